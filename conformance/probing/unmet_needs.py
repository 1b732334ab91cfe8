"""Deriving from a store's capabilities the needs of clauses that it does not meet."""

from collections.abc import Iterator

from pytest_sema.conformance.config.capabilities import UnverifiedReason
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.contract import Need
from pytest_sema.conformance.contracts.faults import FAULTS_NEED, RESTART_NEED
from pytest_sema.conformance.handles.hosts import check_subprocess_support
from pytest_sema.conformance.support.resource_usage import can_measure_usage

_MAX_SIZE_CAP = 32 * 2**20


def find_unmet_needs(subject: StoreUnderTest) -> Iterator[tuple[str, UnverifiedReason]]:
    config, capabilities = subject.config, subject.capabilities
    for name in subject.contract.commands.keys() - capabilities.methods:
        method = config.translate_name(name)
        yield name, UnverifiedReason(f"the store has no {method}", f"add {method}", name)
    size_cap = subject.get_limits().max_result_bytes
    if size_cap is None or size_cap > _MAX_SIZE_CAP:
        reason = "its size cap is " + ("too large to reach" if size_cap else "not known")
        fix = config.describe_parameter_fix("max_result_bytes")
        yield Need.SIZE_CAP, UnverifiedReason(reason, fix)
    if not capabilities.shared:
        fix = config.describe_parameter_fix("path", "namespace")
        fix = "drop `shared = False`" if subject.takes_storage else fix
        yield Need.SHARED, UnverifiedReason("its data belongs to one handle", fix, Need.SHARED)
    elif capabilities.shared == "process":
        fix = 'keep it outside the process and drop `shared = "process"`'
        yield Need.PROCESSES, UnverifiedReason("its data belongs to one process", fix, Need.SHARED)
    elif no_children := check_subprocess_support(subject):
        yield Need.PROCESSES, no_children
    if not can_measure_usage(of_child=config.external_command is not None):
        reason = "this system does not list the descriptors of the store's process"
        yield Need.RESOURCE_COUNTS, UnverifiedReason(reason, "run on Linux")
    if capabilities.shared is not True:
        reason = "its data is in one process, so it has no backend to fail"
        yield FAULTS_NEED, UnverifiedReason(reason, need=FAULTS_NEED)
        yield RESTART_NEED, UnverifiedReason(reason)
    elif not subject.settings.restart_command:
        fix = "if it has a server, pass --sema-restart=COMMAND"
        yield RESTART_NEED, UnverifiedReason("no command restarts its server", fix)
    if capabilities.confined:
        confinement = UnverifiedReason("a handle is tied to one thread", "make it thread-safe")
        yield Need.ONE_HANDLE_OVERLAP, confinement
        if not capabilities.shared:
            yield Need.OVERLAP, confinement
    if not capabilities.on_loop:
        language = "Python " if config.external_command else ""
        yield Need.ASYNC, UnverifiedReason(f"only an async {language}call can be cancelled")
