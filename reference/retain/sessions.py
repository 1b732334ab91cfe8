"""One ledger per session, for children that outlive the run that spawned them."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from pytest_sema.reference.retain.entry import RetainLedgerHooks
from pytest_sema.reference.retain.ledger import RetainConfig, SubagentRetainLedger

MAX_SESSION_LEDGERS = 64

type LedgerFactory = Callable[[RetainConfig, RetainLedgerHooks | None], SubagentRetainLedger]


class SessionReaper(Protocol):
    def on_session_reap(self, callback: Callable[[str], None], /) -> object:
        """Call `callback` with the id of each session that ends."""


class SessionRetainLedgers:
    """An LRU cache of ledgers. Above `limit`, it disposes of the least recently used one."""

    def __init__(
        self, new_ledger: LedgerFactory = SubagentRetainLedger, limit: int = MAX_SESSION_LEDGERS
    ) -> None:
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit!r}")
        self._new_ledger = new_ledger
        self._limit = limit
        self._ledgers: OrderedDict[str, SubagentRetainLedger] = OrderedDict()
        self._hooked: weakref.WeakValueDictionary[int, SessionReaper]
        self._hooked = weakref.WeakValueDictionary()

    def get(self, session_id: str) -> SubagentRetainLedger | None:
        """A read counts as use: a session that only resumes its children is still alive."""
        if session_id in self._ledgers:
            self._ledgers.move_to_end(session_id)
        return self._ledgers.get(session_id)

    def get_or_create(
        self, session_id: str, config: RetainConfig, hooks: RetainLedgerHooks | None = None
    ) -> SubagentRetainLedger:
        """`config` and `hooks` apply only to a ledger that this call creates."""
        ledger = self.get(session_id)
        if ledger is None or ledger.disposed:
            ledger = self._ledgers[session_id] = self._new_ledger(config, hooks)
        if len(self._ledgers) > self._limit:
            _, least_recent = self._ledgers.popitem(last=False)
            least_recent.dispose_all_detached("session_ledger_lru")
        return ledger

    async def release(self, session_id: str) -> None:
        if (ledger := self._ledgers.pop(session_id, None)) is not None:
            await ledger.dispose_all()

    def ensure_reap_hook(self, registry: SessionReaper) -> None:
        """Dispose of a session's ledger when the registry reaps it. Subscribes only once."""
        if id(registry) not in self._hooked:
            registry.on_session_reap(self._reap)
            self._hooked[id(registry)] = registry

    def _reap(self, session_id: str) -> None:
        if (ledger := self._ledgers.pop(session_id, None)) is not None:
            ledger.dispose_all_detached("session_reap")


_process_ledgers = SessionRetainLedgers()

get_session_retain_ledger = _process_ledgers.get
get_or_create_session_retain_ledger = _process_ledgers.get_or_create
release_session_retain_ledger = _process_ledgers.release
ensure_session_reap_hook = _process_ledgers.ensure_reap_hook
