"""The parts that drive the runtime, and what stands in for whatever the user does not supply."""

from typing import Any

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.machines.attempt_count.machine import (
    AttemptCountMachine,
)
from pytest_sema.conformance.machines.claim_atomicity.machine import (
    ClaimAtomicityMachine,
)
from pytest_sema.conformance.machines.cycle_sequence.machine import (
    CycleSequenceMachine,
)
from pytest_sema.conformance.machines.support.base import Part
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart
from pytest_sema.conformance.machines.support.store_part import StorePart
from pytest_sema.conformance.machines.support.violations import COMMON_CLAUSES
from pytest_sema.conformance.machines.ttl_eviction.machine import (
    TtlEvictionMachine,
)
from pytest_sema.reference.registry import AgentRegistry
from pytest_sema.reference.repair import (
    isolation_permits_auto_accept,
    resume_repair_loop,
    run_repair_loop,
)
from pytest_sema.reference.retain import SessionRetainLedgers, SubagentRetainLedger
from pytest_sema.reference.retry import with_retry
from pytest_sema.reference.workflow import WorkflowEngine

REFERENCE_STORES = {
    contract.kind: contract.reference_store for contract in BUILT_IN if contract.reference_store
}

# A user replaces one by overriding the fixture `sema_<name>`.
REFERENCE_COMPONENTS: dict[str, Any] = {
    "workflow_engine": WorkflowEngine,
    "repair_loop": run_repair_loop,
    "repair_resume": resume_repair_loop,
    "auto_accept_guard": isolation_permits_auto_accept,
    "with_retry": with_retry,
    "retain_ledger": SubagentRetainLedger,
    "session_ledgers": SessionRetainLedgers,
    "registry": AgentRegistry,
}

# By fixture name. A machine's base classes are its parts.
MACHINES: dict[str, type[Part]] = {
    "claim_atomicity_machine": ClaimAtomicityMachine,
    "attempt_count_machine": AttemptCountMachine,
    "cycle_sequence_machine": CycleSequenceMachine,
    "ttl_eviction_machine": TtlEvictionMachine,
}
_PARTS = [part for machine in MACHINES.values() for part in machine.__bases__]
RUNTIME_PARTS = [part for part in _PARTS if issubclass(part, RuntimePart)]
STORE_PARTS = [part for part in _PARTS if issubclass(part, StorePart)]


def list_runtime_clauses() -> dict[str, Clause]:
    part_clauses = (clause for part in RUNTIME_PARTS for clause in part.clauses)
    return {clause.id: clause for clause in (*COMMON_CLAUSES, *part_clauses)}
