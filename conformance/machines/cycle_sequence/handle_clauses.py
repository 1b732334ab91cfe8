"""The clauses of the part "live-handles"."""

from functools import partial

from pytest_sema.conformance.machines.cycle_sequence.handle_model import CALLERS, LINEAGES
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.program import step
from pytest_sema.reference.registry import AgentRegistry

_register = partial(step, "register_handle")
_scoped = partial(_register, session_scoped=True)
_settle = partial(step, "settle_handle")
_park = partial(step, "park_handle")
_revive = partial(step, "revive_handle")
_stop = partial(step, "stop_handle")
_collect = partial(step, "collect_stalled_handles")
_activity = partial(step, "note_handle_activity")
_resolve = step("resolve_names")
_watch = step("watch_handles")

STATUS_TRANSITIONS = runtime_clause(
    "handles.status.follows-the-calls",
    "stated",
    "With no store, an agent still settles, parks, stops and revives, but only from the right "
    "status and for a caller who sees it.",
    [
        *(_stop(caller="nobody"), _revive(), _settle(seq_ahead=2), _stop(), _park()),
        *(_revive(caller="crossed"), _revive(), _stop(), _revive(), _park(), _revive()),
        *(step("address_handles"), _stop(), _revive(), step("address_handles")),
        *(_settle(status="failed", seq_ahead=0), _register(), _park(stop_wins=False)),
        *(_stop(), step("address_handles", caller="sub")),
    ],
    rationale="A deployment without a store relies on the same lifecycle, with only memory to "
    "keep it.",
    implemented_by=AgentRegistry.stop,
)
ACTIVE_HANDLES = runtime_clause(
    "handles.active.running-in-the-tree",
    "stated",
    "The active handles of a tree are its running agents, at any depth, in its scope.",
    [*(_register(family=family) for family in LINEAGES), _park(which=0), _settle(which=1)],
    rationale="The cap on delegation counts these, so a wrong list blocks a tree or lets it "
    "exceed the cap.",
    implemented_by=AgentRegistry.active_delegation_handles,
)
NAME_RESOLUTION = runtime_clause(
    "handles.names.follow-the-ladder",
    "stated",
    "A name resolves to the latest agent that took it, and a description to the one agent that "
    "has it, running ones first; exact matches come before normalized ones.",
    [
        *(_register(description="Builder"), _register(description="builder"), _resolve),
        *(_register(description="Builder"), _resolve, _settle(), _resolve),
        *(_settle(which=0), _resolve, _register(name="Builder", family="helper")),
        *(_register(name="Builder", family="grandchild"), _register(name="Builder"), _resolve),
        *(_register(name="builder"), _settle(which=4), _settle(which=5), _resolve),
        *(_revive(which=5), _revive(which=4), _register(name="Builder"), _settle()),
        *(_register(name="Builder"), _settle(), _register(name="Builder"), _settle(), _resolve),
        *(_register(name="Tester", family="cousin"), _resolve),
        *(_register(description="Tester"), _resolve, step("resolve_names", caller="sub")),
        *(_register(name="Tester"), _register(name="Tester"), _settle(), _revive(), _resolve),
    ],
    rationale="A stop or a message that is addressed by name must not reach a different agent.",
    implemented_by=AgentRegistry.resolve_name,
)
LISTINGS = runtime_clause(
    "handles.listings.running-and-visible",
    "stated",
    "Listings and not-found answers show the running agents that the caller sees; a footer gives "
    "a named one by its name alone.",
    [
        *(_register(family=family, description="Tester") for family in LINEAGES),
        *(_register(name="Builder", description="Tester"), _register(name="builder")),
        *(_register(), _register(), _park(), _register(), _settle()),
        *(step("list_handles", caller=caller) for caller in CALLERS),
    ],
    rationale="A model tries again with what it is shown, and must not be shown another caller's "
    "agents.",
    implemented_by=AgentRegistry.running_footer,
)
TEARDOWN = runtime_clause(
    "handles.teardown.aborts-its-own",
    "stated",
    "A teardown aborts and counts the running agents of its owner or session, except those that "
    "its options name; a session's end reaches its subscribers.",
    [
        *(_register(), _settle(), _register(), _park(), _register(family="elsewhere")),
        *(_register(), _scoped(), step("abort_handles", option="skip_session_scoped")),
        *(_register(), step("abort_handles", option="session_scoped_only")),
        *(_scoped(), _scoped(family="helper"), step("end_an_idle_session")),
        *(_revive(which=0), step("abort_handles")),
    ],
    rationale="A child that outlives its parent spends tokens on a result that nobody will read.",
    implemented_by=AgentRegistry.abort_for_owner,
)
STALL_COLLECTION = runtime_clause(
    "handles.stall.kills-the-silent",
    "stated",
    "The system kills a running, session-scoped agent that has shown no activity for longer than "
    "the limit, and no other.",
    [
        *(_scoped(), _park(), _activity(), _scoped(), _settle(), _activity(), _register()),
        *(_scoped(), _scoped(), _activity(), _collect(past_ms=-1), _collect()),
        *(_revive(), _activity(ago_ms=50), _collect(past_ms=-1, by_clock=True)),
        *(_scoped(), _collect(which=4, by_clock=True), _scoped(), _collect(past_ms=500)),
    ],
    rationale="Nothing else bounds a session's agent, and a long run that is still working must "
    "not be killed.",
    implemented_by=AgentRegistry.collect_stalled,
)
QUIESCENCE = runtime_clause(
    "handles.watcher.told-once",
    "stated",
    "A quiescence watcher is called once, when its owner's last agent has ended by any means, "
    "unless it has unsubscribed.",
    [
        *(_watch, _register(), _register(), _watch, step("watch_handles", cancel=True)),
        *(_settle(which=0), _settle(), _revive(), _watch, _stop()),
        *(_scoped(), _watch, _collect(), _scoped(), _watch, _collect(deferred=True)),
        *(_register(), _watch, step("abort_handles"), _register(), _watch, _park(), _stop()),
    ],
    rationale="A deferred completion frame is sent from this call, so without it the parent is "
    "never notified.",
    implemented_by=AgentRegistry.on_quiescent,
)

CLAUSES = (
    STATUS_TRANSITIONS,
    ACTIVE_HANDLES,
    NAME_RESOLUTION,
    LISTINGS,
    TEARDOWN,
    STALL_COLLECTION,
    QUIESCENCE,
)
