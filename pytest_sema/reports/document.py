"""The JSON report. docs/report.schema.json specifies it."""

import json

from pytest_sema.conformance.checks.costs import MethodCost
from pytest_sema.conformance.checks.store_coverage import FileCoverage
from pytest_sema.conformance.failures.description import ACTOR_NAMES
from pytest_sema.conformance.failures.rendering import escape_unprintable
from pytest_sema.conformance.results.clause_verdict import ClauseVerdict
from pytest_sema.conformance.results.verdict import Verdict
from pytest_sema.conformance.values import Json, Record
from pytest_sema.reports.model import ReportedFailure, RunReport, count_statuses, get_versions

_FORMAT_VERSION = 1


def render_json(report: RunReport) -> str:
    document = {
        "version": _FORMAT_VERSION,
        "versions": get_versions(),
        "seed": report.settings.seed,
        "profile": report.settings.profile.name,
        "result": report.result,
        "problems": report.problems,
        "stores": [_serialize_verdict(report, verdict) for verdict in report.verdicts],
        "references": [
            _serialize_verdict(report, v) | {"notes": [], "costs": []} for v in report.references
        ],
        "coverage": list(map(_serialize_coverage, report.coverage)),
    }
    return json.dumps(_escape_strings(document), indent=2) + "\n"


def _serialize_verdict(report: RunReport, verdict: Verdict) -> Record:
    return {
        "name": verdict.store,
        "kind": verdict.kind,
        "calls": verdict.total.call_count,
        "counts": count_statuses(verdict),
        "notes": verdict.notes,
        "costs": list(map(_serialize_cost, report.costs.get(verdict.store, ()))),
        "clauses": list(map(_serialize_clause, verdict.clauses.values())),
        "counterexamples": list(map(_serialize_failure, report.list_failures(verdict))),
    }


def _serialize_coverage(code: FileCoverage) -> Record:
    return {
        "file": code.file,
        "lines": code.statement_count,
        "missedLines": code.lines,
        "missedBranches": code.branches and list(map(list, code.branches)),
    }


def _serialize_cost(cost: MethodCost) -> Record:
    return {
        "method": cost.method,
        "ioCalls": cost.io_calls and {"min": cost.io_calls[0], "max": cost.io_calls[1]},
        "seconds": cost.seconds,
        "otherRows": cost.row_count,
        "growth": cost.growth,
    }


def _serialize_clause(verdict: ClauseVerdict) -> Record:
    clause, reason = verdict.clause, verdict.unverified_reason
    return {
        "id": clause.id,
        "standing": clause.standing,
        "statement": clause.statement,
        "status": verdict.status,
        "exercised": verdict.exercised,
        "plannedCases": verdict.planned_count,
        "completedCases": verdict.completed_count,
        "gap": reason and {"reason": reason.reason, "fix": reason.fix},
    }


def _serialize_failure(reported: ReportedFailure) -> Record:
    # The keys are explicit, so that a new field of `Failure` does not change the format.
    failure = reported.failure
    return {
        "clause": failure.clause,
        "status": reported.status,
        "cause": failure.cause,
        "standing": failure.standing,
        "statement": failure.statement,
        "program": failure.program,
        "race": [
            {"actor": ACTOR_NAMES[e.actor], "what": e.what, "text": e.text, "seconds": e.at}
            for e in failure.race
        ],
        "aftermath": failure.aftermath,
        "expected": failure.expected,
        "got": failure.got,
        "why": failure.why,
        "traceback": failure.traceback,
        "remark": failure.remark,
        "replay": reported.replay_command,
    }


def _escape_strings(value: Json) -> Json:
    """Many JSON parsers reject a lone surrogate, and `jq -r` would print control characters."""
    if isinstance(value, dict):
        return {key: _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_strings, value))
    return escape_unprintable(value) if isinstance(value, str) else value
