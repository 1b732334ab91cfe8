"""The stores' contents, derived from the committed calls.

Store calls are serialized, so the model is exact for a correct store. Every result is compared
with it, so that a store's fault is not attributed to the registry.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs

from pytest_sema.conformance.machines.support.fault_injection import StoreCall
from pytest_sema.conformance.values import Record, snapshot

TERMINAL_STATUSES = ("completed", "failed", "killed")

type Ownership = tuple[str, int]


def get_ownership(row: Record) -> Ownership:
    return row["writerId"], row["writerEpoch"]


def get_claim_state(row: Record | None) -> object:
    """The fields that a refused operation must leave unchanged."""
    return row and (row["status"], get_ownership(row), row.get("parkClaimId"))


def get_checkpoint_status(checkpoints: Mapping[str, Record], token: str | None) -> str:
    return str(checkpoints.get(token or "", {}).get("status", "missing"))


def is_parked_on(row: Record | None, token: str) -> bool:
    return row is not None and row["status"] == "parked" and row.get("checkpointToken") == token


def format_row(row: Record | None) -> str:
    if row is None:
        return "no row"
    fields = ("seq", "writerId", "writerEpoch", "checkpointToken", "parkClaimId")
    values = [f"{field} {row[field]}" for field in fields if field in row]
    return ", ".join([f"a {row['status']} row", *values])


@attrs.frozen
class RowChange:
    """One committed update of an agent's row."""

    replica: int
    old: Record
    new: Record

    @property
    def changed_fields(self) -> set[str]:
        fields = (self.old.keys() | self.new.keys()) - {"rev"}
        return {field for field in fields if self.old.get(field) != self.new.get(field)}

    @property
    def changes_ownership(self) -> bool:
        return get_ownership(self.old) != get_ownership(self.new)

    def is_transition(self, old_status: str, new_status: str) -> bool:
        return (self.old["status"], self.new["status"]) == (old_status, new_status)

    def __str__(self) -> str:
        return f"replica {self.replica} replaced {format_row(self.old)} with {format_row(self.new)}"


class StoreListener(Protocol):
    """Is notified of each commit before the store call returns to the registry."""

    def on_row_create(self, row: Record) -> None: ...

    def on_row_change(self, change: RowChange) -> None: ...

    def on_row_delete(self, replica: int, row: Record) -> None: ...

    def on_checkpoint_decision(self, old_status: str, won: bool) -> None: ...

    def on_store_result(self, call: StoreCall, expected: object, actual: object) -> None: ...


class StoreModel:
    """The agent rows and the checkpoints of one scope."""

    def __init__(self, scope: str, listener: StoreListener) -> None:
        self.rows: dict[str, Record] = {}
        self.checkpoints: dict[str, Record] = {}
        self._scope, self._listener = scope, listener
        self._handlers: dict[tuple[str, str], Callable[..., None]] = {
            ("agents", "put"): self._put_row,
            ("agents", "get"): self._get_row,
            ("agents", "list_by_scope"): self._list_rows,
            ("agents", "update"): self._update_row,
            ("agents", "delete_if"): self._delete_row,
            ("checkpoints", "put"): self._put_checkpoint,
            ("checkpoints", "get"): self._get_checkpoint,
            ("checkpoints", "resolve"): functools.partial(self._decide_checkpoint, "resolved"),
            ("checkpoints", "expire"): functools.partial(self._decide_checkpoint, "expired"),
        }

    def get_checkpoint_status(self, token: str | None) -> str:
        return get_checkpoint_status(self.checkpoints, token)

    def apply_result(self, call: StoreCall, result: Any) -> None:
        if handler := self._handlers.get((call.kind, call.method)):
            handler(call, result, *call.args, **call.keywords)

    def apply_error(self, call: StoreCall, code: str | None) -> None:
        """An error that the contract does not declare has already failed the program."""
        is_put = (call.kind, call.method) == ("agents", "put")
        if code is not None and not (is_put and call.args[0]["handle"] in self.rows):
            self._listener.on_store_result(call, "no exception", code)

    def apply_reap(self, replica: int, remaining_rows: list[Any]) -> None:
        """The store's `reap` returns no handles, so its effect is derived from a listing."""
        rows = {row["handle"]: _normalize_row(row) for row in remaining_rows}
        for handle, old in list(self.rows.items()):
            if handle not in rows:
                self._listener.on_row_delete(replica, self.rows.pop(handle))
            elif rows[handle] != old:
                self.rows[handle] = rows[handle]
                self._listener.on_row_change(RowChange(replica, old, rows[handle]))

    def _find_row(self, handle: str, scope: str) -> Record | None:
        return self.rows.get(handle) if scope == self._scope else None

    # The parameters after the call's result are named as in the store's interface.

    def _put_row(self, call: StoreCall, _: None, record: Record) -> None:
        if record["handle"] in self.rows:
            self._listener.on_store_result(call, "background_agent.already_exists", "no exception")
        row = self.rows[record["handle"]] = _normalize_row(record) | {"rev": 0}
        self._listener.on_row_create(row)

    def _get_row(self, call: StoreCall, result: Any, handle: str, scope: str) -> None:
        self._listener.on_store_result(call, self._find_row(handle, scope), _normalize_row(result))

    def _list_rows(self, call: StoreCall, result: Any, scope: str) -> None:
        if isinstance(result, list | tuple) and all(isinstance(row, dict) for row in result):
            result = {row.get("handle"): _normalize_row(row) for row in result}
        self._listener.on_store_result(call, self.rows if scope == self._scope else {}, result)

    def _update_row(
        self, call: StoreCall, won: Any, handle: str, scope: str, record: Record, expect_rev: int
    ) -> None:
        old = self._find_row(handle, scope)
        if won and old is not None:
            new = self.rows[handle] = _normalize_row(record) | {"rev": old["rev"] + 1}
            self._listener.on_row_change(RowChange(call.replica, old, new))
        self._listener.on_store_result(call, old is not None and old["rev"] == expect_rev, won)

    def _delete_row(
        self, call: StoreCall, won: Any, handle: str, scope: str, expect_rev: int
    ) -> None:
        old = self._find_row(handle, scope)
        if won and old is not None:
            self._listener.on_row_delete(call.replica, self.rows.pop(handle))
        self._listener.on_store_result(call, old is not None and old["rev"] == expect_rev, won)

    def _put_checkpoint(self, call: StoreCall, _: None, token: str, record: Record) -> None:
        self.checkpoints[token] = _normalize_checkpoint(record)

    def _get_checkpoint(self, call: StoreCall, result: Any, token: str) -> None:
        actual = _normalize_checkpoint(result)
        self._listener.on_store_result(call, self.checkpoints.get(token), actual)

    def _decide_checkpoint(
        self, status: str, call: StoreCall, won: Any, token: str, scope: str, decision: Any = None
    ) -> None:
        old_status = self.get_checkpoint_status(token) if scope == self._scope else "missing"
        if won and old_status != "missing":
            self.checkpoints[token] = self.checkpoints[token] | {"status": status}
        self._listener.on_checkpoint_decision(old_status, bool(won))
        self._listener.on_store_result(call, old_status == "pending", won)


def _normalize_row(row: Any) -> Any:
    """Remove the differences that the contract permits: null fields, and an absent `rev` of 0."""
    if not isinstance(row := snapshot(row), dict):
        return row
    return {"rev": 0} | {field: value for field, value in row.items() if value is not None}


def _normalize_checkpoint(checkpoint: Any) -> Any:
    if not isinstance(checkpoint, dict):
        return checkpoint
    return {field: checkpoint.get(field) for field in ("status", "sessionId")}
