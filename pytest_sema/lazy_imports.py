"""What `plugin` and `fixtures` use only on demand.

pluggy and pytest read every attribute of a registered module, which would resolve lazy imports
there. This module is not registered.
"""

lazy from pytest_sema import fixture_support
lazy from pytest_sema.collection import Collection
lazy from pytest_sema.config import explain_clauses
lazy from pytest_sema.conformance.machines.catalog import REFERENCE_COMPONENTS
lazy from pytest_sema.controller import Controller
lazy from pytest_sema.internal_errors import InternalErrors
lazy from pytest_sema.termination import Termination

__all__ = [
    "REFERENCE_COMPONENTS",
    "Collection",
    "Controller",
    "InternalErrors",
    "Termination",
    "explain_clauses",
    "fixture_support",
]
