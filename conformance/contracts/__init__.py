"""The built-in store kinds. Each is a package with its clauses, model and contract."""

from pytest_sema.conformance.contracts.agents.contract import AGENTS
from pytest_sema.conformance.contracts.checkpoints.contract import CHECKPOINTS
from pytest_sema.conformance.contracts.journal.contract import JOURNAL
from pytest_sema.conformance.contracts.runs.contract import RUNS
from pytest_sema.conformance.contracts.tool_results.contract import TOOL_RESULTS

BUILT_IN = (JOURNAL, RUNS, CHECKPOINTS, AGENTS, TOOL_RESULTS)
