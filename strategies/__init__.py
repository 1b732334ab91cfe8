"""Hypothesis strategies for ids, payloads and records."""

from pytest_sema.strategies.dice import Cast, Dice
from pytest_sema.strategies.names import IdFamily, id_families, ids, scopes
from pytest_sema.strategies.payloads import json_values, texts
from pytest_sema.strategies.records import journal_entries, workflow_runs
from pytest_sema.strategies.runtime_records import agent_records, checkpoints

__all__ = [
    "Cast",
    "Dice",
    "IdFamily",
    "agent_records",
    "checkpoints",
    "id_families",
    "ids",
    "journal_entries",
    "json_values",
    "scopes",
    "texts",
    "workflow_runs",
]
