"""A process's state for one agent: its row, and the members that cannot be serialized."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any, Literal

import attrs

from pytest_sema.reference.abort import AbortController, AbortSignal
from pytest_sema.reference.agents import AgentStatus
from pytest_sema.reference.registry.lane import WriteLane
from pytest_sema.reference.registry.rows import Patch, Row, optional_str_field

type Notify = Callable[[Any, str | None], Literal["queued", "parked", "queue_full"]]
"""A running agent's inbox. Takes a message and its priority, and returns the disposition."""
type ResolveStop = Callable[[], Awaitable[bool]]
"""Expires a parked agent's checkpoint. False means that it was already resolved."""


def _validate_identifier(_spec: object, field: attrs.Attribute[Any], value: object) -> None:
    if not (isinstance(value, str) and value.isprintable() and value.split() == [value]):
        raise ValueError(f"{field.name} must be printable text with no spaces, not {value!r}")


@attrs.frozen(kw_only=True)
class AgentSpec:
    """A background agent about to run."""

    scope: str
    owner: str | None = optional_str_field()
    parent_session_id: str | None = optional_str_field()
    root_session_id: str | None = optional_str_field()
    session_scoped: bool = False
    """The agent may outlive the task that started it, until the session ends."""
    id: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(_validate_identifier)
    )
    name: str | None = attrs.field(
        default=None, validator=attrs.validators.optional(_validate_identifier)
    )
    description: str | None = optional_str_field()
    attaches_channel: bool = True
    """The spawner will call `attach_notify`, so messages may wait for it."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.scope, str) or not self.scope:
            raise ValueError(f"scope must be a non-empty string, not {self.scope!r}")
        if not (self.owner or self.parent_session_id or self.root_session_id):
            raise ValueError(
                "an agent needs an owner, a parent_session_id or a root_session_id, "
                "or no caller could ever reach it"
            )

    def to_row_fields(self) -> Patch:
        return {
            "scope": self.scope,
            "owner": self.owner,
            "parentSessionId": self.parent_session_id,
            "rootSessionId": self.root_session_id,
            "sessionScoped": self.session_scoped or None,
            "name": self.name,
            "description": self.description,
        }


@attrs.frozen(kw_only=True)
class AgentView:
    """A snapshot of a handle."""

    id: str
    status: AgentStatus
    seq: int
    cycle: int
    retained: bool
    signal: AbortSignal = attrs.field(eq=False, repr=False)
    row: Row = attrs.field(repr=False)
    """The in-memory row, without `rev`. It may be newer than the stored row."""


@attrs.define(eq=False, kw_only=True)
class AgentHandle:
    row: Row
    serial: int
    """The handle's index in registration order."""
    abort: AbortController = attrs.Factory(AbortController)
    lane: WriteLane | None = None

    cycle: int = 0
    """The revival count, which distinguishes the current run's calls from an earlier run's."""
    cycle_required: bool = False
    retained: bool = False
    resolve_stop: ResolveStop | None = None

    attaches_channel: bool = True
    notify: Notify | None = None
    pending_messages: deque[tuple[Any, str | None]] = attrs.Factory(deque)

    polls: dict[asyncio.Event, None] = attrs.Factory(dict)
    spills: dict[str, bool] = attrs.Factory(dict)
    """This cycle's spill refs, and whether each was stored."""

    @property
    def id(self) -> str:
        return str(self.row["handle"])

    @property
    def status(self) -> AgentStatus:
        status: AgentStatus = self.row["status"]
        return status

    @property
    def has_unwritten_changes(self) -> bool:
        return self.lane is not None and (self.lane.busy or self.lane.behind)

    def wake_polls(self) -> None:
        for poll in self.polls:
            poll.set()

    def view(self) -> AgentView:
        return AgentView(
            id=self.id,
            status=self.status,
            seq=self.row["seq"],
            cycle=self.cycle,
            retained=self.retained,
            signal=self.abort.signal,
            row=deepcopy(self.row),
        )
