"""Stopping one request to a supervised child at its I/O points, and injecting faults there."""

import contextlib
import errno
from collections.abc import Callable

from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.handles.channel import Channel, Replies
from pytest_sema.conformance.handles.child_stacks import find_source_line
from pytest_sema.conformance.handles.protocol import PYTHON_STACKS
from pytest_sema.conformance.history import PreemptionPoint
from pytest_sema.conformance.program import ANY_IO, IO_IDLE, IO_RETURN, ScheduleEntry
from pytest_sema.conformance.supervision.supervisor import Supervisor
from pytest_sema.conformance.supervision.watches import IoStop, IoWatch, StoreFiles


class IoControl:
    """Puts each `IoStop` on `replies`. `pause_at` returns the schedule entry to apply, if any."""

    def __init__(
        self,
        channel: Channel,
        supervisor: Supervisor,
        files: StoreFiles,
        tracer: CallTracer,
        replies: Replies,
        pause_at: Callable[[PreemptionPoint], ScheduleEntry | None],
    ) -> None:
        self._channel, self._supervisor, self._replies = channel, supervisor, replies
        self._stops, self._pause_at = set(tracer.stops or ()), pause_at
        self._own_code = tracer.own_code
        self._watch = IoWatch(files, self._stops, replies.put)
        self._idle_points: list[PreemptionPoint] = []

    def start(self) -> None:
        """Call this before the request is sent."""
        if connections := self._supervisor.list_connections():
            peers = ", ".join(sorted({connection.peer for connection in connections}))
            point = PreemptionPoint(IO_IDLE, 1, "", 0, io_call=f"the idle connections to {peers}")
            self._idle_points.append(point)
            entry = self._pause_at(point) if (IO_IDLE, 1) in self._stops else None
            if entry and entry.is_fault:
                for connection in connections:
                    with contextlib.suppress(OSError):  # the child has just closed it
                        connection.shut_down()
        self._supervisor.set_watch(self._watch)

    def resolve_stop(self, stop: IoStop) -> ScheduleEntry | None:
        """Return the entry if the caller must kill the child. The system call stays blocked."""
        entry = self._pause_at(self._add_source_line(stop))
        if entry is None:
            stop.call.allow()
        elif entry.is_fault:
            try:
                self._watch.inject_fault(stop, entry)
            except OSError:  # such as a short write to a file that was opened with O_DIRECT
                stop.call.fail(errno.ENOSPC)
        else:
            if entry.then == "tear" and stop.connection is None:
                with contextlib.suppress(OSError):
                    stop.call.write_prefix(entry.size)
            return entry
        return None

    def resolve_return(self) -> ScheduleEntry | None:
        """Stop after the last I/O call, if the schedule says so, before the reply is accepted."""
        stops = {(IO_RETURN, 1), (ANY_IO, len(self._watch.points) + 1)}
        return None if self._stops.isdisjoint(stops) else self._pause_at(self._make_return_point())

    def list_points(self) -> list[PreemptionPoint]:
        """Empty if the call did no I/O on the store's files or connections."""
        points = self._watch.points
        return [*self._idle_points, *points, self._make_return_point()] if points else []

    def close(self) -> None:
        """Release any background thread that reached a stop after the reply."""
        self._supervisor.set_watch(None)
        while not self._replies.empty():
            if isinstance(stop := self._replies.get(), IoStop):
                stop.call.allow()

    def _make_return_point(self) -> PreemptionPoint:
        elapsed = self._watch.points[-1].elapsed if self._watch.points else 0
        return PreemptionPoint(IO_RETURN, 1, "", elapsed, io_call="its return")

    def _add_source_line(self, stop: IoStop) -> PreemptionPoint:
        channel, thread_id = self._channel, stop.call.thread_id
        if channel.has_feature(PYTHON_STACKS) and (
            source := find_source_line(channel.hello["pid"], thread_id, self._own_code)
        ):
            return stop.point._replace(file=source[0], line=source[1])
        return stop.point
