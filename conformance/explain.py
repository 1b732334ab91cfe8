"""The text and Python example of a clause, for `--sema-explain` and the spec pages."""

import textwrap
from collections.abc import Sequence

from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.checks.crashes import list_example_crashes
from pytest_sema.conformance.checks.faults import list_example_faults
from pytest_sema.conformance.checks.races import list_race_scenarios
from pytest_sema.conformance.config.profiles import PROFILES
from pytest_sema.conformance.config.settings import Settings, find_clause
from pytest_sema.conformance.config.store_config import StoreConfig
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.target import Target
from pytest_sema.conformance.contract import Clause, Contract, Limits, Need
from pytest_sema.conformance.contracts import interop
from pytest_sema.conformance.contracts.faults import RESTART_NEED
from pytest_sema.conformance.failures.attribution import get_race_clause
from pytest_sema.conformance.failures.description import ACTOR_NAMES
from pytest_sema.conformance.failures.languages import format_step
from pytest_sema.conformance.literals import truncate_text
from pytest_sema.conformance.probing.canaries import build_canary_sweeps, build_canary_writes
from pytest_sema.conformance.program import CLOSE, OPEN, Case, Step, close

NO_EXAMPLE = "It has no example of its own: every program of the machines tests it."
_MAX_STEPS = 16
_WIDTH = 88


def explain_topic(topic: str, contracts: Sequence[Contract]) -> str:
    """One clause in full; or a line for each clause that starts with `topic`, or for "all"."""
    contracts = list(map(interop.add_interop_clauses, contracts))
    clauses = list_clauses(contracts)
    if matches := [c for c in clauses.values() if topic == "all" or c.id.startswith(f"{topic}.")]:
        return "\n".join(f"{c.id} ({c.standing}): {c.statement}" for c in matches)
    clause = find_clause(topic, clauses)
    contract = next((contract for contract in contracts if clause.id in contract.clauses), None)
    paragraphs = [f"{clause.id} ({clause.standing})\n{textwrap.fill(clause.statement, _WIDTH)}"]
    if clause.rationale:
        paragraphs.append(textwrap.fill(f"Why it matters: {clause.rationale}", _WIDTH))
    if location := clause.implementation:
        paragraphs.append(
            f"Implemented by: {location.qualified_name} in pytest_sema/reference/{location.file}"
        )
    example = textwrap.indent("\n".join(format_example(clause, contract)), "    ")
    return "\n\n".join([*paragraphs, f"Its example:\n{example}" if example else NO_EXAMPLE])


def format_example(clause: Clause, contract: Contract | None) -> list[str]:
    """With no contract, the clause is a machine's, and its example is made of rules."""
    if contract and {Need.NAMESPACE_SWEEP, Need.NAMESPACE_DESTROY}.intersection(clause.needs):
        return _format_canary_example(clause, contract)
    case = _select_example(clause, contract)
    store_handles = {step.handle for step in case.list_steps()} - {*interop.PEER_HANDLES}
    has_many_handles = len(store_handles) > 1

    def format_steps(steps: Sequence[Step]) -> list[str]:
        omitted_count = len(steps) - _MAX_STEPS
        lines = [
            truncate_text(_format_statement(contract, step, has_many_handles), 400)
            for step in steps[:_MAX_STEPS]
        ]
        return lines + [f"...  # and {omitted_count} more"] * (omitted_count > 0)

    action = "killed" if len(case.actors) == 1 else "cancelled" if case.schedule else "paused"
    action += " at each point in turn"
    if clause.marker == "sema_fault":
        is_restart = RESTART_NEED in clause.needs
        action = "after the server restarts" if is_restart else "with each I/O call failed in turn"
    race_lines = [
        line
        for index, actor in enumerate(case.actors)
        for line in (
            f"# {ACTOR_NAMES[index]}, " + ("meanwhile" if index else action),
            *format_steps(actor),
        )
    ]
    process_note = ["# each handle is in a process of its own"] * (clause.marker == "sema_process")
    after_lines = ["# afterwards", *format_steps(case.after)] if case.after else []
    return [*process_note, *format_steps(case.steps), *race_lines, *after_lines]


def _format_canary_example(clause: Clause, contract: Contract) -> list[str]:
    write = build_canary_writes(contract)[0]
    reads = [step for step in contract.audit([write]) if not contract.is_write(step)]
    sweeps = [_format_statement(contract, step, True) for step in build_canary_sweeps(contract)]
    return [
        "# store1 and store2 have different namespaces",
        _format_statement(contract, write.with_handle(1), True),
        *(sweeps if Need.NAMESPACE_SWEEP in clause.needs else ["store1.destroy()"]),
        *(_format_statement(contract, read.with_handle(1), True) for read in reads),
    ]


def _format_statement(contract: Contract | None, step: Step, has_many_handles: bool) -> str:
    store = (
        "state" if contract is None else f"store{step.handle + 1}" if has_many_handles else "store"
    )
    store = "peer" if interop.is_peer_step(step) else store
    code = format_step(contract, step, step.args, store, _get_runtime_variables(contract, step))
    if step.rounds:
        code = f"for i in range({step.rounds}): {code}"
    if step.op == CLOSE and not interop.is_peer_step(step):
        code += "  # and its next call opens it afresh"
    if step.scramble_arguments:
        code += "  # then change its arguments"
    return f"scramble({code})" if step.scramble_result else code


def _get_runtime_variables(contract: Contract | None, step: Step) -> dict[str, str]:
    """Variables for values resolved at run time: `live_rev` for `expect_rev="live"`."""
    if contract is None or step.op not in contract.commands:
        return {}
    resolved = contract.resolve(contract.initial, step)
    return {
        name: f"{value}_{name.rpartition('_')[2]}"
        for name, value in step.args.items()
        if isinstance(value, str) and resolved.get(name) != value
    }


def _select_example(clause: Clause, contract: Contract | None) -> Case:
    if contract is None:
        return next(iter(clause.build_cases(Limits())), Case())
    # A subject with every capability. Its store is never instantiated.
    parameters, settings = frozendict(max_result_bytes=False), Settings(PROFILES["default"])
    subject = StoreUnderTest(
        StoreConfig(Target(object), object, parameters, [contract], settings, contract)
    )
    subject.update_capabilities(on_loop=True, shared=True, methods=frozenset(contract.commands))
    if cases := clause.build_cases(subject.get_limits(clause.settings)):
        # The first cases of a volume clause are small, so they are not representative.
        return max(cases, key=lambda case: sum(step.rounds for step in case.steps))
    if clause.marker == interop.MARKER:
        return _build_interop_example(subject, clause)
    if clause.marker == "sema_crash":
        return list_example_crashes(subject, clause)[0].case
    if clause.marker == "sema_fault":
        return list_example_faults(subject, clause)[0]
    scenarios = [scenario.case for scenario in list_race_scenarios(subject)]
    matching_cases = [case for case in scenarios if get_race_clause(contract, case) == clause.id]
    return (
        matching_cases[0]
        if matching_cases
        else next(case for case in scenarios if case.actors[1][0].handle)
    )


def _build_interop_example(subject: StoreUnderTest, clause: Clause) -> Case:
    contract, peer = subject.contract, interop.PEER_HANDLES[0]
    if clause.id == contract.get_clause_id(interop.ATOMIC):
        scenarios = (scenario.case for scenario in list_race_scenarios(subject))
        race = next(case for case in scenarios if case.actors[1][0].handle)
        return race.map(lambda step: step.with_handle(peer) if step.handle else step)
    write = next(filter(contract.is_write, contract.tour))
    reads = contract.audit([write])
    if clause.id == contract.get_clause_id(interop.UPGRADE):
        return Case([write.with_handle(peer), close(peer), Step(OPEN, {}), *reads])
    return Case([write, *(read.with_handle(peer) for read in reads)])
