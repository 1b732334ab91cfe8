"""The repair loop: run a worker, grade it with a trusted oracle, and have it fix what failed."""

from pytest_sema.reference.repair.bundle import (
    MAX_DIAGNOSTICS,
    RepairBundle,
    repair_bundle_from_checkpoint,
    reseed_bundle,
)
from pytest_sema.reference.repair.config import RepairAttempt, RepairLoopConfig, RepairResult
from pytest_sema.reference.repair.isolation import (
    ExecResult,
    ExecutionEnv,
    IsolationClass,
    LocalExecutionEnv,
    OracleIsolationVerdict,
    assert_oracle_isolation,
    isolation_permits_auto_accept,
)
from pytest_sema.reference.repair.loop import RepairLoop, resume_repair_loop, run_repair_loop
from pytest_sema.reference.repair.oracle import (
    OracleResult,
    OracleTier,
    RepairOracle,
    RepairTerminal,
    terminal_for_tier,
)

__all__ = [
    "MAX_DIAGNOSTICS",
    "ExecResult",
    "ExecutionEnv",
    "IsolationClass",
    "LocalExecutionEnv",
    "OracleIsolationVerdict",
    "OracleResult",
    "OracleTier",
    "RepairAttempt",
    "RepairBundle",
    "RepairLoop",
    "RepairLoopConfig",
    "RepairOracle",
    "RepairResult",
    "RepairTerminal",
    "assert_oracle_isolation",
    "isolation_permits_auto_accept",
    "repair_bundle_from_checkpoint",
    "reseed_bundle",
    "resume_repair_loop",
    "run_repair_loop",
    "terminal_for_tier",
]
