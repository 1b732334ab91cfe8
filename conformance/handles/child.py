"""Serves a Python store over the JSON-lines protocol. Imports neither pytest nor Hypothesis.

Run as `python -m pytest_sema.conformance.handles.child [FD]`. The first input line specifies the
store. With FD, a socket, the process is a fork server: it forks once per connection received,
which saves crash tests the interpreter start-up. Every process exits when its input closes.
"""

import contextlib
import functools
import importlib
import json
import os
import resource
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, NoReturn

lazy import coverage

from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.concurrency.tracer import CallTracer
from pytest_sema.conformance.concurrency.workers import EventLoopThread, WorkerPool
from pytest_sema.conformance.config.loading import Factory, load_factory
from pytest_sema.conformance.config.own_code import OwnCode
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.errors import InternalError, UnusableError
from pytest_sema.conformance.handles.local import LocalHandle
from pytest_sema.conformance.handles.protocol import (
    PROTOCOL_VERSION,
    PYTHON_STACKS,
    Message,
    encode,
)
from pytest_sema.conformance.history import PreemptionPoint, Raised
from pytest_sema.conformance.supervision.seccomp import install_filter
from pytest_sema.conformance.values import snapshot


def _start_coverage(config: Message | None) -> Callable[[], None]:
    """Return a function that saves the coverage data collected so far."""
    if config is None:
        return lambda: None
    collector = coverage.Coverage(
        data_file=os.path.join(config["directory"], ".coverage"),
        data_suffix=True,
        branch=True,
        include=config["include"],
        config_file=False,
    )
    collector.set_option("run:disable_warnings", ["no-data-collected"])
    collector.start()
    return collector.save


_PARENT_POLL_S = 0.5
_FEATURES = ["clock", "watch", PYTHON_STACKS]
_PROTOCOL_FIELDS = slice(PreemptionPoint._fields.index("io_call"))


class Server:
    def __init__(self, factory: Factory, config: Message, output: IO[bytes]) -> None:
        self._factory, self._config, self._output = factory, config, output
        self._own_code = OwnCode(config["packages"])
        self._worker = WorkerPool().get_loop() if config["onLoop"] else WorkerPool().get_thread(0)
        self._lock = threading.Lock()
        self._handles: dict[int, LocalHandle] = {}
        self._clock = StoreClock(TimeMode(config["time"]))
        self._paused: dict[int, tuple[CallTracer, Future[Any]]] = {}
        self._is_tearing = False
        self._save_coverage = _start_coverage(config["coverage"])

    def serve(self, requests: IO[bytes], handover_fd: int | None = None) -> NoReturn:
        if handover_fd is not None:
            install_filter(handover_fd, [requests.fileno(), self._output.fileno()])
        self._send({"hello": PROTOCOL_VERSION, "pid": os.getpid(), "features": _FEATURES})
        with self._report_internal_errors():
            for line in requests:
                request = json.loads(line)
                if request["op"] in ("open", "clock"):
                    self._set_clock(request)
                if request["op"] == "resume":
                    self._resume(request)
                elif request["op"] != "clock":
                    self._worker.start(self._handle_request(request))
        self._save_coverage()
        os._exit(0)

    @contextlib.contextmanager
    def _report_internal_errors(self) -> Iterator[None]:
        """Without this report, the child's exit or silence would be attributed to the store."""
        try:
            yield
        except Exception:
            try:
                self._write({"internalError": traceback.format_exc()})
            finally:
                os._exit(1)

    def _send(self, message: Message) -> None:
        if self._is_tearing:
            os.kill(os.getpid(), signal.SIGKILL)
        self._write(message)

    def _write(self, message: Message) -> None:
        with self._lock:
            self._output.write(encode(message))
            self._output.flush()

    def _set_clock(self, request: Message) -> None:
        clock = self._clock
        if clock.frozen:
            clock.start = request["now"]
        elif clock.mode is TimeMode.PATCHED:
            if request["shift"] < clock.shift:
                clock.close()
                clock.shift = 0
            clock.advance(request["shift"] - clock.shift)

    async def _handle_request(self, request: Message) -> None:
        with self._report_internal_errors():
            tracer = self._create_tracer(request)
            work = self._prepare_call(request, tracer)
            reply: Message
            try:
                result = await work
            except InternalError:
                raise
            except BaseException as error:
                raised = Raised.from_exception(error)
                fields = {"message": raised.summary, "code": raised.code, "stack": raised.traceback}
                reply = {"error": fields}
            else:
                reply = {"result": snapshot(result)}
            if tracer is not None:
                tracer.guard.raise_error()
            if isinstance(self._worker, EventLoopThread):
                self._worker.loop.guard.raise_error()
            if self._config["killable"] and not self._is_tearing:
                self._save_coverage()  # the process may be killed right after the reply
            trail = [point[_PROTOCOL_FIELDS] for point in tracer.points] if tracer else []
            self._send({"id": request["id"], **reply, "trail": trail})

    def _prepare_call(self, request: Message, tracer: CallTracer | None) -> Awaitable[Any]:
        if request["op"] == "open":
            arguments = request["arguments"]
            arguments |= {name: Path(arguments[name]) for name in request["paths"]}
            if "clock" in arguments:
                arguments["clock"] = self._clock
            handle = LocalHandle(self._factory, arguments, on_loop=self._config["onLoop"])
            self._handles[request["handle"]] = handle
            return handle.open(tracer)
        if request["op"] == "close":
            return self._handles.pop(request["handle"]).close(destroy=request["destroy"])
        handle = self._handles[request["handle"]]
        return handle.call(request["method"], request["args"], request["kwargs"], tracer)

    def _create_tracer(self, request: Message) -> CallTracer | None:
        if "watch" not in request:
            return None

        def on_stop(point: PreemptionPoint) -> Future[Any]:
            resumed: Future[Any] = Future()
            self._paused[request["id"]] = tracer, resumed
            self._send({"id": request["id"], "paused": point[_PROTOCOL_FIELDS]})
            return resumed

        stops, record = request["watch"]["stops"], request["watch"]["record"]
        stops = None if stops is None else [(location, nth) for location, nth in stops]
        tracer = CallTracer(self._own_code, stops, on_stop, record=record, lines_in_coroutines=True)
        return tracer

    def _resume(self, request: Message) -> None:
        tracer, resumed = self._paused.pop(request["id"])
        if "tear" in request:
            # A write past the limit is truncated. SIGXFSZ ends the process if it writes the rest,
            # and SIGKILL at its next point, so the store never acts on the short count.
            self._is_tearing, tracer.is_enabled, tracer.stops = True, True, None
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (request["tear"], request["tear"]))
        resumed.set_result(None)


def _can_fork() -> bool:
    """A fork loses the threads that imports started. `os.fork` warns of native threads."""
    if threading.active_count() > 1:
        return False
    with warnings.catch_warnings(record=True, action="always") as fork_warnings:
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.kill(pid, signal.SIGKILL)  # an at-fork handler may be deadlocked
    os.waitpid(pid, 0)
    return not fork_warnings


def _serve_forks(control: socket.socket, factory: Factory, config: Message) -> NoReturn:
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if (pid := os.fork()) == 0:
                control.close()
                server = Server(factory, config, connection.makefile("wb"))
                server.serve(connection.makefile("rb"), *descriptors[1:])
            for handover_fd in descriptors[1:]:
                os.close(handover_fd)
            # Close the connection only after the fork has exited and released its locks.
            os.waitpid(pid, 0)
    os._exit(0)


@contextlib.contextmanager
def _exit_with_parent(parent_pid: int) -> Iterator[None]:
    """Exit if the parent does, even in a blocked import. A thread would prevent forking."""
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent_pid or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, _PARENT_POLL_S, _PARENT_POLL_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main() -> None:
    # The store keeps its standard streams, but they no longer carry the protocol.
    requests, output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ["PYTHONBREAKPOINT"] = "0"  # a debugger would read end-of-file, and quit the call
    config = json.loads(requests.readline())
    sys.path[:] = config["sysPath"]
    if config["time"] == TimeMode.PATCHED:
        sys.modules["pytest"] = None  # type: ignore[assignment]  # time_machine would import it
        import time_machine  # noqa: F401

        del sys.modules["pytest"]
    with _exit_with_parent(config["parentPid"]):
        loaded = load_factory(config["target"], Path(config["directory"]))
    factory = functools.partial(loaded, *config["args"], **config["keywords"])
    if len(sys.argv) == 1:
        Server(factory, config, output).serve(requests, config.get("handoverFd"))
    # Preload lazy imports, which every fork would otherwise repeat.
    for driver in [*config["drivers"], *["coverage"] * bool(config["coverage"])]:
        with contextlib.suppress(ImportError):
            importlib.import_module(driver)
    output.write(encode({"hello": PROTOCOL_VERSION, "canFork": _can_fork()}))
    output.flush()
    _serve_forks(socket.socket(fileno=int(sys.argv[1])), factory, config)


if __name__ == "__main__":
    try:
        main()
    except UnusableError as error:
        # Print before the output closes, since that is when the kit reads stderr.
        print(str(error).splitlines()[0], file=sys.stderr, flush=True)
        os._exit(1)
