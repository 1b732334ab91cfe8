"""A conformance kit for the stores behind `@sema-agent/core` runtimes.

The public names are imported on first use, since pytest loads this package in every run.
"""

lazy from pytest_sema.conformance.api import (
    check_runtime,
    check_store,
    sandbox,
    workflow_run_store_contract,
)
lazy from pytest_sema.conformance.config.target import Target
lazy from pytest_sema.conformance.errors import UnusableError
lazy from pytest_sema.conformance.results.verdict import Verdict
lazy from pytest_sema.conformance.values import scramble

__all__ = [
    "Target",
    "UnusableError",
    "Verdict",
    "check_runtime",
    "check_store",
    "sandbox",
    "scramble",
    "workflow_run_store_contract",
]
