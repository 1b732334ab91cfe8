"""Creating handles and launch specs, which depend only on the store's language."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from pytest_sema.conformance.concurrency.clocks import StoreClock
from pytest_sema.conformance.config.backends import split_attribute
from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.handles.channel import Channel, ChildError
from pytest_sema.conformance.handles.foreign import ForeignHandle
from pytest_sema.conformance.handles.handle import Handle
from pytest_sema.conformance.handles.local import LocalHandle
from pytest_sema.conformance.handles.process import LaunchSpec
from pytest_sema.conformance.handles.protocol import Message
from pytest_sema.conformance.handles.remote import RemoteHandle

type Connect = Callable[[], Channel]

_PYTHON_CHILD = (sys.executable, "-P", "-m", "pytest_sema.conformance.handles.child")
_NODE_COVERAGE_MODULE = Path(__file__).with_name("coverage.mjs")
_PYTHON_START_TIMEOUT_S = 60
_START_TIMEOUT_FACTOR = 3
_SCALAR_TYPES = (str, int, float, bool, type(None))


def get_launch_spec(subject: StoreUnderTest, *, killable: bool = False) -> LaunchSpec:
    """Raises `ChildError` if a child process cannot load the store."""
    if external := subject.config.external_command:
        command, directory = list(external.command), subject.state.coverage_directory
        if saves_coverage := bool(directory and external.export and not killable):
            query = urlencode({"directory": directory})
            command.insert(1, f"--import={_NODE_COVERAGE_MODULE.as_uri()}?{query}")
        return LaunchSpec(
            command,
            _START_TIMEOUT_FACTOR * subject.settings.timeout,
            external.directory,
            has_dedicated_pipes=external.export is not None,
            needs_reaper=True,
            saves_at_exit=saves_coverage,
            stderr_line_count=6,
        )
    config = _describe_store(subject) | {"killable": killable}
    saves_coverage = bool(config["coverage"]) and not killable
    return LaunchSpec(
        _PYTHON_CHILD,
        _PYTHON_START_TIMEOUT_S,
        None,
        config,
        can_fork=True,
        saves_at_exit=saves_coverage,
    )


def create_shared_handle(
    subject: StoreUnderTest, connect: Connect, arguments: Mapping[str, Any], clock: StoreClock
) -> Handle:
    """Create a handle in this process or, for a foreign store, in the shared child process."""
    if subject.config.external_command is None:
        return LocalHandle(subject.config.factory, arguments, on_loop=subject.capabilities.on_loop)
    try:
        connect()  # so that start-up time does not count toward a call's timeout
    except ChildError as error:
        subject.close()
        raise UnusableError(str(error)) from None
    return ForeignHandle(subject, connect, arguments, clock, alone=False)


def create_remote_handle(
    subject: StoreUnderTest,
    connect: Connect,
    arguments: Mapping[str, Any],
    clock: StoreClock,
    *,
    killable: bool,
) -> Handle:
    """Create a handle in a dedicated child process."""
    if subject.config.external_command is None:
        return RemoteHandle(connect, arguments, clock, killable=killable)
    return ForeignHandle(subject, connect, arguments, clock, killable=killable)


def _describe_store(subject: StoreUnderTest) -> Message:
    """Return the first message for a Python child, which specifies the store to load."""
    target, name = subject.config.target, subject.config.target.name
    factory: Any = subject.config.factory
    args, keywords = [], {}
    if not isinstance(target.factory, str):
        if isinstance(factory, functools.partial):
            args, keywords, factory = list(factory.args), factory.keywords, factory.func
        module, _, qualname = target.factory_name.partition(":")
        imported: Any = sys.modules.get(module)
        for part in qualname.split("."):
            imported = getattr(imported, part, None)
        if imported != split_attribute(factory)[0] or module == "__main__":
            raise ChildError("the factory cannot be imported by name in another process")
    values = [
        *args,
        *keywords.values(),
        *(value for value in subject.config.values.values() if not isinstance(value, Path)),
    ]
    if not all(type(value) in _SCALAR_TYPES for value in values):
        raise ChildError("the factory takes a value that cannot be sent to another process")
    capabilities, directory = subject.capabilities, subject.state.coverage_directory
    include = subject.state.covered_files
    return {
        "target": name,
        "args": args,
        "keywords": keywords,
        "directory": str(target.directory),
        "sysPath": sys.path,
        "parentPid": os.getpid(),
        "onLoop": capabilities.on_loop,
        "time": capabilities.time_mode,
        "drivers": capabilities.drivers,
        "packages": sorted(capabilities.own_code.packages or ()),
        "coverage": directory and {"directory": str(directory), "include": include},
    }


def check_subprocess_support(subject: StoreUnderTest) -> UnverifiedReason | None:
    if os.name != "posix":
        return UnverifiedReason(
            "child processes need a POSIX system", "run on Linux or macOS", Need.SHARED
        )
    try:
        get_launch_spec(subject)
    except ChildError as error:
        fix = "define it at the top of a module, and pass it only strings, numbers and paths"
        return UnverifiedReason(str(error), fix, Need.SHARED)
    return None
