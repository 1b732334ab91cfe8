"""The part "live-handles": one registry without stores, compared with a model of its handles."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition

from pytest_sema.conformance.machines.cycle_sequence import handle_checks, handle_clauses
from pytest_sema.conformance.machines.cycle_sequence.handle_driver import (
    TEARDOWN_OPTIONS,
    HandleDriver,
)
from pytest_sema.conformance.machines.cycle_sequence.handle_model import CALLERS, LABELS, LINEAGES
from pytest_sema.conformance.machines.registry.port import ClauseChecker
from pytest_sema.conformance.machines.registry.store_model import TERMINAL_STATUSES
from pytest_sema.conformance.machines.support.base import rule
from pytest_sema.conformance.machines.support.runtime_part import RuntimePart

_DEFAULT_CALLER = "task in chat"
_INDEXES = st.integers(-1, 4)
_CALLERS = st.sampled_from([_DEFAULT_CALLER] * 4 + [*CALLERS])
_LABELS = st.sampled_from([None, *LABELS])


class LiveHandles(RuntimePart):
    """A registry reports its agents accurately, and each sweep ends only its own targets.

    `which` indexes the agents in registration order, modulo their count. Each rule ends by
    comparing every agent's status with the model, and a mismatch violates that rule's clause.
    """

    name = "live-handles"
    machine = "cycle_sequence_machine"
    components = ("registry",)
    clauses = handle_clauses.CLAUSES
    steps = 15

    def __init__(self) -> None:
        super().__init__()
        self.handle_driver = HandleDriver(self)

    @rule(
        family=st.sampled_from(["child", "child", *LINEAGES]),
        name=_LABELS,
        description=_LABELS,
        session_scoped=st.booleans(),
    )
    def register_handle(
        self,
        family: str = "child",
        name: str | None = None,
        description: str | None = None,
        session_scoped: bool = False,
    ) -> None:
        """Register a running agent, with the scope, owner and sessions of `family`."""
        self.handle_driver.register_agent(
            family, name=name, description=description, session_scoped=session_scoped
        )

    @rule(
        which=_INDEXES,
        status=st.sampled_from(TERMINAL_STATUSES),
        seq_ahead=st.none() | st.integers(0, 2),
    )
    def settle_handle(
        self, which: int = -1, status: str = "completed", seq_ahead: int | None = None
    ) -> None:
        """Settle an agent: the first terminal status of a cycle wins."""
        self.handle_driver.settle_agent(which, status, seq_ahead)

    @rule(which=_INDEXES, stop_wins=st.booleans())
    def park_handle(self, which: int = -1, stop_wins: bool = True) -> None:
        """Park an agent: only a running one parks, and it then reports the next cycle's `seq`."""
        self.handle_driver.park_agent(which, stop_wins)

    @rule(which=_INDEXES, caller=_CALLERS)
    def revive_handle(self, which: int = -1, caller: str = _DEFAULT_CALLER) -> None:
        """Revive a finished agent: `seq` increases, and its previous cycle cannot settle it."""
        self.handle_driver.revive_agent(which, CALLERS[caller])

    @rule(which=_INDEXES, caller=_CALLERS)
    def stop_handle(self, which: int = -1, caller: str = _DEFAULT_CALLER) -> None:
        """Stop an agent: it is killed if visible, and either running or parked with `stop_wins`."""
        self.handle_driver.stop_agent(which, CALLERS[caller])

    @rule(caller=_CALLERS)
    def address_handles(self, caller: str = _DEFAULT_CALLER) -> None:
        """Call methods with an unknown id, then message each agent and open its claim window."""
        self.handle_driver.address_agents(CALLERS[caller])

    @rule(caller=_CALLERS)
    def resolve_names(self, caller: str = _DEFAULT_CALLER) -> None:
        """Resolve exact, normalized and unknown names, with and without `prefer_running`."""
        self.handle_driver.resolve_names(CALLERS[caller])

    @rule(caller=_CALLERS)
    def list_handles(self, caller: str = _DEFAULT_CALLER) -> None:
        """Read every listing: each shows the running agents that are visible to `caller`."""
        self.handle_driver.list_agents(CALLERS[caller])

    @rule(caller=_CALLERS, option=st.sampled_from([*TEARDOWN_OPTIONS]))
    def abort_handles(self, caller: str = _DEFAULT_CALLER, option: str = "none") -> None:
        """Abort the running agents of `caller`, except those that `option` excludes."""
        self.handle_driver.abort_agents(CALLERS[caller], option)

    @rule()
    def end_an_idle_session(self) -> None:
        """Reap a session that has no agents: only current subscribers are notified."""
        self.handle_driver.reap_idle_session()

    @rule(which=_INDEXES, ago_ms=st.sampled_from([None, None, 50]))
    def note_handle_activity(self, which: int = -1, ago_ms: int | None = None) -> None:
        """Record an agent's activity: the row of one that is not running stays unchanged."""
        self.handle_driver.note_activity(which, ago_ms)

    @rule(
        which=_INDEXES,
        past_ms=st.sampled_from([-1, 1, 500]),
        by_clock=st.booleans(),
        deferred=st.booleans(),
    )
    def collect_stalled_handles(
        self, which: int = -1, past_ms: int = 1, by_clock: bool = False, deferred: bool = False
    ) -> None:
        """Collect stalled agents, `past_ms` after the stall timeout of agent `which`."""
        self.handle_driver.collect_stalled(which, past_ms, by_clock, deferred)

    @rule(owner=st.sampled_from(["task", "errand"]), cancel=st.booleans())
    def watch_handles(self, owner: str = "task", cancel: bool = False) -> None:
        """Subscribe to the quiescence of `owner`; with `cancel`, unsubscribe before it occurs."""
        self.handle_driver.add_watcher(owner, cancel)

    @precondition(lambda self: self.handle_driver.handles)
    @invariant()
    def check_active_handles(self) -> None:
        """The active handles of each delegation tree are exactly its running agents."""
        port, handles = self.handle_driver.port, self.handle_driver.handles
        with ClauseChecker(self, handle_clauses.ACTIVE_HANDLES.id) as check:
            self.call_in_loop(lambda: handle_checks.check_active_handles(check, port, handles))

    @precondition(lambda self: self.handle_driver.watchers)
    @invariant()
    def check_quiescence_watchers(self) -> None:
        """Each subscribed watcher is called once, when its owner has no running agent."""
        check = ClauseChecker(self, handle_clauses.QUIESCENCE.id)
        for watcher in self.handle_driver.watchers:
            handle_checks.check_watcher(check, watcher, self.handle_driver.handles)
