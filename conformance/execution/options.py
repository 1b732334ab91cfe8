"""How a case is run, as against what it does."""

import attrs

from pytest_sema.conformance.execution.prefixes import NamePrefix

# How long a replay waits for an actor that may be blocked. A dry run yields a shorter time.
DEFAULT_BLOCKED_TIMEOUT_S = 0.1


@attrs.frozen(kw_only=True)
class ExecutionOptions:
    """Names get `prefix`, or else a fresh one unless the storage is private.

    With `verbatim_names` the caller has made them unique. Unless `checked`, only a hang is a
    violation. With `reuse_instance`, earlier cases may have left rows under other names.
    """

    checked: bool = True
    reuse_instance: bool = False
    timeout: float | None = None
    blocked_timeout: float = DEFAULT_BLOCKED_TIMEOUT_S
    prefix: NamePrefix | None = None
    verbatim_names: bool = False

    def with_fresh_prefix(self) -> ExecutionOptions:
        return attrs.evolve(self, prefix=NamePrefix())


DEFAULT_OPTIONS = ExecutionOptions()
REUSING = ExecutionOptions(reuse_instance=True)
UNCHECKED = ExecutionOptions(checked=False)
UNCHECKED_VERBATIM = ExecutionOptions(checked=False, verbatim_names=True)
