"""The events of a cluster, and the decorator that subscribes a checker's method to one."""

import enum
from collections.abc import Callable, Coroutine
from typing import Any

import attrs

type Action = Callable[..., Coroutine[Any, Any, Any]]
"""The body of an operation. It takes the `Operation`, then the operation's arguments."""


class Event(enum.Enum):
    """Store events and `RETURN` occur under any overlap or fault, so they check safety only."""

    STORE_REQUEST = enum.auto()
    """`(call)`: a replica made a store call, which may never commit."""
    ROW_CREATE = enum.auto()
    """`(agent, row)`"""
    ROW_CHANGE = enum.auto()
    """`(agent, change)`"""
    ROW_DELETE = enum.auto()
    """`(replica_index, row)`"""
    CHECKPOINT_DECISION = enum.auto()
    """`(old_status, won)`: a `resolve` or an `expire` returned."""
    RETURN = enum.auto()
    """`(operation)`: the action returned a result other than None."""
    ISOLATED_RETURN = enum.auto()
    """It also started in a quiescent cluster, so every write during it was its own."""
    FAULT_FREE_RETURN = enum.auto()
    """It also triggered no fault and ended in a quiescent cluster, so it must make progress."""
    EXECUTE = enum.auto()
    """`(operation, **arguments)`: the method is awaited instead of the action."""


_OPERATION_EVENTS = (Event.RETURN, Event.ISOLATED_RETURN, Event.FAULT_FREE_RETURN, Event.EXECUTE)


@attrs.frozen
class Hook:
    event: Event
    action: Action | None
    method: Callable[..., Any]


def on(event: Event, action: Action | None = None) -> Callable[[Callable[..., Any]], Hook]:
    """Subscribe a checker's method to `event`. An operation's event also needs its `action`."""
    if not isinstance(event, Event):
        raise TypeError(f"event must be an Event, not {event!r}")
    if event in _OPERATION_EVENTS and not callable(action):
        raise TypeError(f"{event} needs an operation's function as action, not {action!r}")
    if event not in _OPERATION_EVENTS and action is not None:
        raise TypeError(f"{event} takes no action, but was given {action!r}")
    return lambda method: Hook(event, action, method)
