"""Deferring Ctrl-C and termination signals to a point where cleanup can still run."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import attrs

_TERMINATION_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGHUP") if hasattr(signal, n)]
# `timeout` and shells signal a process and then its group, which is still one request.
_DUPLICATE_INTERVAL_S = 1.0


@attrs.define
class _SignalState:
    is_deferring: bool = False
    pending_count: int = 0
    termination_signal: int | None = None
    termination_time: float = -math.inf


_state = _SignalState()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _defer_signal(signal_number: int, frame: object) -> None:
    _state.pending_count += 1
    if _state.pending_count > 1:  # a repeated signal is not deferred
        raise_pending_interrupt()


def _handle_termination(signal_number: int, frame: object) -> None:
    if time.monotonic() - _state.termination_time < _DUPLICATE_INTERVAL_S:
        return
    _state.termination_signal, _state.termination_time = signal_number, time.monotonic()
    if not _state.is_deferring:
        raise KeyboardInterrupt(signal.Signals(signal_number).name)
    _defer_signal(signal_number, frame)


def raise_pending_interrupt() -> None:
    if _state.pending_count and _is_main_thread():
        _state.pending_count = 0
        raise KeyboardInterrupt


def _replace_handlers(signal_numbers: list[int], old_handler: Any, new_handler: Any) -> list[int]:
    """Return the signals that had `old_handler`. A user's handler is left in place."""
    replaced = [
        signal_number
        for signal_number in signal_numbers
        if signal.getsignal(signal_number) is old_handler
    ]
    for signal_number in replaced:
        signal.signal(signal_number, new_handler)
    return replaced


@contextlib.contextmanager
def _override_handlers(
    signal_numbers: list[int], old_handler: Any, new_handler: Any
) -> Iterator[list[int]]:
    replaced = (
        _replace_handlers(signal_numbers, old_handler, new_handler) if _is_main_thread() else []
    )
    try:
        yield replaced
    finally:
        _replace_handlers(replaced, new_handler, old_handler)


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Nothing changes on another thread, inside another such block, or under a user's handler."""
    if _state.is_deferring or not _is_main_thread():
        yield
        return
    try:
        _state.is_deferring = True
        with _override_handlers([signal.SIGINT], signal.default_int_handler, _defer_signal):
            yield
    finally:
        _state.is_deferring = False
        raise_pending_interrupt()


@contextlib.contextmanager
def interrupt_on_termination(*, resend_signal: bool = True) -> Iterator[None]:
    """SIGTERM and SIGHUP raise `KeyboardInterrupt`, unless the user handles or ignores them.

    With `resend_signal`, the signal ends the process after the block has cleaned up, so that a
    caller who catches `KeyboardInterrupt` does not outlive it.
    """
    replaced: list[int] = []
    try:
        with _override_handlers(
            _TERMINATION_SIGNALS, signal.SIG_DFL, _handle_termination
        ) as replaced:
            yield
    finally:
        if (signal_number := _state.termination_signal) in replaced:
            _state.termination_signal, _state.termination_time = None, -math.inf
            if resend_signal:
                signal.raise_signal(signal_number)


def suspend_termination_handlers() -> contextlib.AbstractContextManager[object]:
    """Undo `interrupt_on_termination` while code that does not use the kit runs."""
    return _override_handlers(_TERMINATION_SIGNALS, _handle_termination, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):  # a store's own worker process must still die of `terminate()`
    os.register_at_fork(
        after_in_child=lambda: _replace_handlers(
            _TERMINATION_SIGNALS, _handle_termination, signal.SIG_DFL
        )
    )
