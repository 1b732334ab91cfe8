"""The machines accept every representation of a read result that the contracts accept."""

import json

import pytest

from pytest_sema import check_runtime, check_store
from pytest_sema.conformance.contracts.agents import model as agent_model
from pytest_sema.conformance.contracts.checkpoints import model as checkpoint_model
from pytest_sema.conformance.contracts.journal import entries
from pytest_sema.conformance.contracts.runs import model as run_model
from pytest_sema.conformance.machines.catalog import REFERENCE_STORES
from pytest_sema.conformance.shapes import get_optional_fields

READ_SHAPES = {
    "journal": {"load": [entries.ENTRY]},
    "runs": {"get": run_model.RUN},
    "checkpoints": {"get": checkpoint_model.CHECKPOINT},
    "agents": {"get": agent_model.RECORD, "list_by_scope": [agent_model.RECORD]},
}


def convert_value(value, shape, form):
    """Sets absent optional fields to None if `form` is "nones"; otherwise omits None fields."""
    if isinstance(shape, list) and isinstance(value, list):
        return [convert_value(item, shape[0], form) for item in value]
    if not (isinstance(shape, dict) and isinstance(value, dict)):
        return value
    optional = get_optional_fields(shape)
    fields = {
        key: convert_value(item, shape.get(key, shape.get(f"{key}?")), form)
        for key, item in sorted(value.items())
        if item is not None or key not in optional
    }
    return dict.fromkeys(optional if form == "nones" else ()) | fields


def make_converting_store(kind, form):
    def wrap_read(method, shape):
        def read(*args):
            value = json.dumps(convert_value(method(*args), shape, form))
            return json.loads(value, parse_int=float if form == "doubles" else int)

        return read

    base = REFERENCE_STORES[kind]
    reads = {
        name: wrap_read(getattr(base, name), shape) for name, shape in READ_SHAPES[kind].items()
    }
    return type("ConvertingStore", (base,), reads)


@pytest.mark.parametrize("form", ["nones", "doubles"])
@pytest.mark.parametrize("kind", READ_SHAPES)
def test_store_that_passes_its_contract_passes_the_machines(kind, form):
    store = make_converting_store(kind, form)
    verdict = check_store(store, kind, only=["sequence"], profile="quick", seed=0)
    assert verdict.passed, str(verdict)
    verdict = check_runtime({kind: store}, profile="quick", seed=0)
    assert verdict.passed, str(verdict)
