"""Step builders and sample fields for the programs of a BackgroundAgentStore."""

from pytest_sema.conformance.program import Step, step
from pytest_sema.conformance.values import Json, Record


def _make_record(handle: str, scope: str, fields: Record) -> Record:
    return {
        "handle": handle,
        "scope": scope,
        "status": "completed",
        "createdAt": 10,
        "updatedAt": 10,
        "seq": 1,
        "writerId": "w",
        "writerEpoch": 1,
    } | fields


def put(handle: str = "a", scope: str = "s", **fields: Json) -> Step:
    return step("put", record=_make_record(handle, scope, fields))


def get(handle: str = "a", scope: str = "s") -> Step:
    return step("get", handle=handle, scope=scope)


def update(handle: str = "a", scope: str = "s", expect: Json = "live", **fields: Json) -> Step:
    record = _make_record(handle, scope, fields)
    return step("update", handle=handle, scope=scope, record=record, expect_rev=expect)


def delete(handle: str = "a", scope: str = "s", expect: Json = "live") -> Step:
    return step("delete_if", handle=handle, scope=scope, expect_rev=expect)


def listing(scope: str = "s") -> Step:
    return step("list_by_scope", scope=scope)


def reap(scope: str = "s", now: int = 100, stale: int | None = None, **bounds: Json) -> Step:
    return step("reap", scope=scope, now=now, **bounds, stale_running_max_age_ms=stale)


FULL: Record = {
    "endedAt": 12,
    "sessionId": "a",
    "checkpointToken": "b",
    "parkClaimId": "a",
    "stoppedBy": "user",
    "error": "error",
    "result": "result",
    "name": "name",
    "extra": {"list": [{"n": 1}]},
}
# The registry writes these too, so a store may have a column for each and return it as None.
REGISTRY_FIELDS: Record = {
    "description": "description",
    "owner": "owner",
    "parentSessionId": "parent",
    "rootSessionId": "root",
    "sessionScoped": False,
    "resultFull": "full",
    "resultIsPartial": False,
    "errorCode": "code",
    "errorRetryable": False,
    "errorRetryAfterMs": 0,
    "completionId": "completion",
    "orgAdmission": {},
}
