"""Unusual properties of a case, each with a transformation that removes it.

If the case still fails without a feature, it has been simplified. Otherwise the feature is the
cause, and the failure is attributed to the feature's clause: a row that is read back incorrectly
only when a similar id exists violates the clause about ids, not the one about `put`.
"""

import re
import string
import zlib
from collections.abc import Callable

import attrs

from pytest_sema.conformance.contract import FACTORY_DEFAULT, Contract
from pytest_sema.conformance.contracts import common
from pytest_sema.conformance.program import CLOSE, OPEN, ROUND, Case
from pytest_sema.conformance.shapes import DROP, Role
from pytest_sema.conformance.values import Json

type CaseTransform = Callable[[Contract, Case], Case]

_PAYLOAD_ROLES = (Role.TEXT, Role.PAYLOAD, Role.UNKNOWN)
_NUL_OR_SURROGATE = re.compile("[\x00\ud800-\udfff]")
_SIMPLE_TEXT = re.compile(r"[a-z][a-z0-9]{0,15}")
_MAX_SMALL_LENGTH = 1000
_MAX_SMALL_ROUNDS = 16


@attrs.frozen
class Feature:
    clause: str
    remove: CaseTransform
    is_payload: bool = False


def _transform_values(replace_value: Callable[[Role, Json], Json]) -> CaseTransform:
    return lambda contract, case: case.map(
        lambda step: contract.transform_step(step, replace_value)
    )


def _override_fields(**fields: bool | int) -> CaseTransform:
    return lambda contract, case: case.map(lambda step: attrs.evolve(step, **fields))  # type: ignore[arg-type]


def _list_strings(value: Json) -> list[str]:
    if isinstance(value, dict):
        return [*value, *_list_strings(list(value.values()))]
    if isinstance(value, list):
        return [text for item in value for text in _list_strings(item)]
    return [value] if isinstance(value, str) else []


def _simplify_payloads(is_unusual: Callable[[Json], object]) -> CaseTransform:
    """Replace unusual payloads with short text. Distinct values stay distinct."""

    def replace_value(role: Role, value: Json) -> Json:
        if role in _PAYLOAD_ROLES and is_unusual(value):
            return f"v{zlib.crc32(ascii(value).encode()) % 1000}"
        return value

    return _transform_values(replace_value)


def _is_complex(value: Json) -> bool:
    return not (isinstance(value, str) and _SIMPLE_TEXT.fullmatch(value))


def _simplify_names(contract: Contract, case: Case) -> Case:
    """Single letters in the same order as before, since a store may sort by name."""
    all_names = {name for step in case.list_steps() for _, name in contract.list_names(step)}
    # A name that a loop also generates is kept, so that both steps still use the same key.
    loop_patterns = [
        re.escape(name).replace(re.escape(ROUND), r"\d+") for name in all_names if ROUND in name
    ]
    names = sorted(
        name
        for name in all_names
        if ROUND not in name and not any(re.fullmatch(pattern, name) for pattern in loop_patterns)
    )
    if all(len(name) == 1 and name in string.ascii_lowercase for name in names):
        return case
    letters = dict(zip(names, string.ascii_lowercase, strict=False))
    return case.map(
        lambda step: contract.rename_step(step, lambda _, name: letters.get(name, name))
    )


def _limit_rounds(contract: Contract, case: Case) -> Case:
    return case.map(lambda step: step.with_rounds(min(step.rounds, _MAX_SMALL_ROUNDS)))


def _remove_closes(contract: Contract, case: Case) -> Case:
    return attrs.evolve(case, steps=[step for step in case.steps if step.op != CLOSE])


def _use_one_handle(contract: Contract, case: Case) -> Case:
    if case.actors or not any(step.handle for step in case.steps):
        return case
    steps = [step for step in case.steps if step.op != OPEN]
    return attrs.evolve(case, steps=steps).map(lambda step: step.with_handle(0))


def _use_one_process(contract: Contract, case: Case) -> Case:
    return case if case.crashes else attrs.evolve(case, remote=())


def _use_one_scope(contract: Contract, case: Case) -> Case:
    names = (*contract.list_names(step) for step in case.steps)
    first_scope = next((name for role, name in names if role is Role.SCOPE), None)
    if first_scope is None or case.actors:
        return case
    return case.map(
        lambda step: contract.rename_step(
            step, lambda role, name: first_scope if role is Role.SCOPE else name
        )
    )


def _pass_every_setting(contract: Contract, case: Case) -> Case:
    settings = {name: value for name, value in case.settings.items() if value != FACTORY_DEFAULT}
    return attrs.evolve(case, settings=settings)


def _replace_zero(role: Role, value: Json) -> Json:
    return 1 if role is Role.FIXED and type(value) is int and value == 0 else value


# In priority order: a failure that requires several features is attributed to the first.
FEATURES = (
    Feature(common.DEFAULT_LIFETIME, _pass_every_setting),
    Feature(
        common.NUL_AND_SURROGATES,
        _simplify_payloads(lambda value: any(map(_NUL_OR_SURROGATE.search, _list_strings(value)))),
    ),
    Feature(common.ALIAS_ARGUMENTS, _override_fields(scramble_arguments=False)),
    Feature(common.ALIAS_RESULTS, _override_fields(scramble_result=False)),
    Feature(common.MANY_ROWS, _limit_rounds),
    Feature(
        common.LARGE_VALUES,
        _simplify_payloads(lambda v: sum(map(len, _list_strings(v))) > _MAX_SMALL_LENGTH),
        True,
    ),
    Feature(
        common.OPTIONAL_NONE,
        _transform_values(
            lambda role, value: DROP if value is None and role is not Role.UNKNOWN else value
        ),
    ),
    Feature(common.IDS_DISTINCT, _simplify_names),
    Feature(common.ROUND_TRIP, _simplify_payloads(_is_complex), True),
    Feature(
        common.UNKNOWN_FIELDS,
        _transform_values(lambda role, value: DROP if role is Role.UNKNOWN else value),
        True,
    ),
    Feature(common.PROCESS_VISIBLE, _use_one_process),
    Feature(common.REOPEN, _remove_closes),
    Feature(common.VISIBLE, _use_one_handle),
    # These have no clause. The model attributes failures to scopes and zeros, even irrelevant ones.
    Feature("several scopes", _use_one_scope),
    Feature("zeros", _transform_values(_replace_zero)),
)


def remove_violated_features(contract: Contract, case: Case, violated: set[str]) -> Case:
    """Remove the features whose clauses are `violated`, so that `case` can expose other faults."""
    for feature in FEATURES if violated else ():
        names = [feature.clause] + [common.IDS_ACCEPTED] * (feature.clause == common.IDS_DISTINCT)
        if not violated.isdisjoint(map(contract.get_clause_id, names)):
            case = feature.remove(contract, case)
    return case
