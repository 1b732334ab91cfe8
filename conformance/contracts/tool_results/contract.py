"""The `tool_results` kind: the commands and programs of a ToolResultStore."""

from collections.abc import Sequence

from pytest_sema.conformance.contract import (
    Command,
    Introduction,
)
from pytest_sema.conformance.contracts.common import collect_clauses, define_contract
from pytest_sema.conformance.contracts.table import Table
from pytest_sema.conformance.contracts.tool_results import clauses, model
from pytest_sema.conformance.contracts.tool_results.clauses import get, put
from pytest_sema.conformance.program import Case, Step
from pytest_sema.conformance.shapes import ID, TEXT
from pytest_sema.reference import InMemoryToolResultStore


def _build_audit_steps(steps: Sequence[Step]) -> list[Step]:
    return [*map(get, dict.fromkeys(step.args["ref"] for step in steps if _is_single_put(step)))]


def _is_single_put(step: Step) -> bool:
    return step.op == "put" and not step.rounds


def _build_bulk_program(row_count: int) -> list[Step]:
    return [
        put(),
        put("text$i", "r$i").with_rounds(row_count),
        put("second"),
        get(),
        get("r$i").with_rounds(row_count),
    ]


_INTRODUCTION = """\
It keeps the whole text of results that were too long to show. The declarations use this store \
without declaring it, so this project defines its interface."""

TOOL_RESULTS = define_contract(
    "tool_results",
    reference_store=InMemoryToolResultStore,
    introduction=Introduction("The tool-result store", _INTRODUCTION),
    clauses=collect_clauses(clauses),
    commands=[
        Command(
            "get",
            model.judge_get,
            lambda dice, cast: {"ref": dice.pick(cast.ids)},
            {"ref": ID},
            rivals=[get()],
        ),
        Command(
            "put",
            model.judge_put,
            lambda dice, cast: {"ref": dice.pick(cast.ids), "text": dice.pick(cast.texts)},
            {"ref": ID, "text": TEXT},
            writes=True,
            rivals=[put("new")],
            self_race_steps=[put("longer")],
            atomic=clauses.PUT_ATOMIC.id,
        ),
    ],
    tour=[put(), get("b"), put("other", "b"), get(), get("b"), put("second"), get(), get("b")],
    showcase=[put(), get(), put("second"), get()],
    initial=Table(),
    audit=_build_audit_steps,
    starts={"rows": [[], [put(), get()]]},
    # A put returns nothing, so only a read before the other put resumes shows which was stored.
    race_cases=[Case([], [[put("new")], [put("longer"), get()]])],
    bulk=_build_bulk_program,
    requires_explicit_kind=True,
)  # fmt: skip
