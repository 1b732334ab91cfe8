"""The clauses of the retain ledger and of the table of session ledgers.

In the examples, a ledger holds two children and has a TTL of 100 ms.
"""

import functools

from pytest_sema.conformance.machines.support.combinations import (
    MAX_INT32,
    MULTI_BYTE,
    PAST_32_BITS,
    add_pairwise_examples,
)
from pytest_sema.conformance.machines.support.violations import runtime_clause
from pytest_sema.conformance.machines.ttl_eviction.programs import build_expiry_program
from pytest_sema.conformance.program import step
from pytest_sema.reference.retain import (
    SessionRetainLedgers,
    SubagentRetainEntry,
    SubagentRetainLedger,
    resume_retained,
)

_spawn = functools.partial(step, "spawn_child")
_settle = functools.partial(step, "settle_child")
_wake = functools.partial(step, "wake_child")
_evict = functools.partial(step, "evict_child")
_abandon = functools.partial(step, "abandon_child")
_wait = functools.partial(step, "ledger_is_left_alone")
_jump_clock = functools.partial(step, "wall_clock_jumps")
_sweep = functools.partial(step, "sweep_ledger")
_overflow = functools.partial(step, "ledger_is_crowded")
_dispose = functools.partial(step, "dispose_ledger")
_open = functools.partial(step, "sessions_open")
_read = functools.partial(step, "session_is_read")
_end = functools.partial(step, "session_ends")

_TTLS_MS = (1, 0, MAX_INT32, PAST_32_BITS)

RUNNING_NEVER_EXPIRES = runtime_clause(
    "ledger.ttl.running-never-expires",
    "stated",
    "A child never expires while its first run or a resume is in flight.",
    [_spawn(), _wait(ms=200), _sweep(), _settle(), _wait(ms=50), _wake(), _wait(ms=200),
     _sweep(ahead_ms=200)],
    rationale="Expiry releases the child's session, which a run in flight is still writing to.",
    implemented_by=SubagentRetainLedger.sweep_expired,
)  # fmt: skip
TTL_FROM_SETTLE = runtime_clause(
    "ledger.ttl.from-last-settle",
    "stated",
    "An idle child stays for its whole time to live, which runs from its last settle.",
    [_spawn(), _wait(ms=50), _settle(), _wait(ms=99), _sweep(), _wake(), _settle(),
     _wait(ms=99), _sweep()],
    rationale="A child that worked for a long time must still leave its parent the whole window "
    "to follow up.",
    implemented_by=SubagentRetainLedger.mark_settled,
)  # fmt: skip
TIMER_EXPIRES = runtime_clause(
    "ledger.ttl.timer-expires",
    "stated",
    "A child expires on time in a ledger that receives no calls.",
    [_spawn(), _settle(), _wait(ms=100), _spawn(), _settle(), _wait(ms=50), _wake(),
     _wait(ms=100), _settle(), _wait(ms=100), _spawn(), _settle(), _wake(admitted=False),
     _wait(ms=100)],
    rationale="A parent that has become inactive would otherwise pin its children's sessions for "
    "ever.",
    implemented_by=SubagentRetainLedger.mark_settled,
)  # fmt: skip
SWEEP_EXPIRES = runtime_clause(
    "ledger.ttl.touch-sweeps",
    "stated",
    "A sweep or a registration evicts every expired child, even if its timer is late.",
    [_spawn(), _spawn(call="b"), _settle(), _settle(call="b"), _sweep(ahead_ms=100), _spawn(),
     _settle(), _jump_clock(ms=100), _spawn(call="b")],
    rationale="Timers run late in a busy or suspended process, and an expired child must not be "
    "resumed or take up room.",
    implemented_by=SubagentRetainLedger.sweep_expired,
)  # fmt: skip
OWN_TTL = runtime_clause(
    "ledger.ttl.own-overrides",
    "stated",
    "A child's own time to live overrides the ledger's, whether longer, shorter or zero.",
    add_pairwise_examples([
     _spawn(ttl_ms=200), _spawn(call="b", ttl_ms=50), _settle(), _settle(call="b"),
     _wait(ms=50), _wait(ms=100), _sweep(), _wait(ms=50), _spawn(ttl_ms=0), _settle(),
     _spawn(ttl_ms=50), _settle(), _sweep(ahead_ms=50)],
     build_expiry_program, size=(1, 2, PAST_32_BITS), ledger_ttl_ms=_TTLS_MS,
     own_ttl_ms=(None, *_TTLS_MS), call=("a", MULTI_BYTE), is_resumed=(False, True),
     defers_frame=(False, True), release_fails=(False, True)),
    rationale="One ledger holds children with different needs, and a host that asks for zero "
    "means zero.",
    implemented_by=SubagentRetainLedger.sweep_expired,
)  # fmt: skip
SIZE_BOUNDED = runtime_clause(
    "ledger.size.bounded",
    "stated",
    "In a full ledger the idle child that settled first is evicted, or else the new child is not "
    "retained.",
    [_spawn(ttl_ms=50), _spawn(call="b"), _spawn(call="c"), _settle(call="b"), _wait(ms=1),
     _settle(), _spawn(call="d"), _wake(), _spawn(call="e"), _overflow(), _overflow(size=300),
     _dispose(next_size=0), _spawn()],
    rationale="Each retained child pins a session, so their number must be capped without killing "
    "one that is running.",
    implemented_by=SubagentRetainLedger.register,
)  # fmt: skip
SYNCHRONOUS_REMOVAL = runtime_clause(
    "ledger.removal.synchronous",
    "stated",
    "A removal takes the child out at once, without waiting for its release.",
    [_spawn(), _evict(), _spawn(), _abandon(), _spawn(), _settle(), _sweep(ahead_ms=100)],
    rationale="A child that could be found during its release could be resumed into a session "
    "that is being destroyed.",
    implemented_by=SubagentRetainLedger.evict,
)
RELEASES_ONCE = runtime_clause(
    "ledger.removal.releases-once",
    "stated",
    "An eviction aborts the child's resume and releases its session exactly once.",
    [_spawn(), _settle(), _evict(), _evict(), _wait(ms=200), _spawn(), _settle(), _wake(),
     _evict(), _spawn(), _settle(), _wait(ms=100), _dispose()],
    rationale="No release leaks the session, and a second one may hit a session that is in use "
    "again.",
    implemented_by=SubagentRetainLedger.evict,
)  # fmt: skip
ABANDON_NEVER_RELEASES = runtime_clause(
    "ledger.removal.abandon-never-releases",
    "stated",
    "An abandoned child's session is never released.",
    [_spawn(), _settle(), _abandon(), _wait(ms=200), _evict(), _spawn(), _settle(), _wake(),
     _settle(ending="suspended"), _dispose()],
    rationale="The session now belongs to a checkpoint, whose approval will need it.",
    implemented_by=SubagentRetainLedger.abandon,
)  # fmt: skip
FLUSHES_FRAME = runtime_clause(
    "ledger.removal.flushes-frame",
    "stated",
    "Every kind of removal sends the child's deferred frame exactly once.",
    [call for removal in ([_evict()], [_abandon()], [_wait(ms=100)], [_sweep(ahead_ms=100)],
                          [_spawn(call="b"), _spawn(call="c"), _evict(call="b")], [_dispose()])
     for call in (_spawn(), _settle(defers_frame=True), *removal)],
    rationale="The deferred frame is the parent's only notice that the child has finished.",
    implemented_by=SubagentRetainLedger.evict,
)  # fmt: skip
TOMBSTONES = runtime_clause(
    "ledger.tombstones.bounded-fifo",
    "stated",
    "The ledger remembers the most recently evicted ids, up to its cap, and a repeat counts as "
    "recent.",
    [_spawn(), _spawn(call="b"), *(_spawn(call=call) for call in "cdce"), _evict(),
     _settle(call="b"), _wait(ms=100)],
    rationale="A caller should learn that a child was evicted and not that it never existed, "
    "without that memory growing for ever.",
    implemented_by=SubagentRetainLedger.was_evicted,
)  # fmt: skip
FAILURES_COUNTED = runtime_clause(
    "ledger.failures.counted",
    "stated",
    "A failed release that nobody awaits is counted, kept as the last error, and reported to the "
    "sink.",
    [call for removal in ([_wait(ms=100)], [_sweep(ahead_ms=100)], [_evict()],
                          [_spawn(call="b"), _spawn(call="c"), _evict(call="b")],
                          [_dispose(detached=True, next_has_sink=False)], [_wait(ms=100)])
     for call in (_spawn(release_fails=True), _settle(), *removal)],
    rationale="A release that a timer started has no caller to raise to, so a leak of sessions "
    "would go unseen.",
    implemented_by=SubagentRetainLedger.note_detached_failure,
)  # fmt: skip
SINK_FAILURES = runtime_clause(
    "ledger.failures.sink-counted-apart",
    "stated",
    "A sink that raises is counted apart from the failure reported to it.",
    [_dispose(next_sink_fails=True), _spawn(release_fails=True), _settle(), _wait(ms=100)],
    rationale="A broken logger must neither hide the failed release nor be mistaken for a second "
    "one.",
    implemented_by=SubagentRetainLedger.note_detached_failure,
)
DISPOSAL = runtime_clause(
    "ledger.disposal.final",
    "stated",
    "Disposal tries every release, raises one that failed, can be repeated, and rejects new "
    "children.",
    [_spawn(release_fails=True), _spawn(call="b"), _settle(call="b"), _wake(call="b"),
     _dispose(), _spawn(), _dispose(detached=True)],
    rationale="Nothing cleans up after disposal, so a session that it skips, or that arrives "
    "later, is leaked.",
    implemented_by=SubagentRetainLedger.dispose_all,
)  # fmt: skip
CYCLE = runtime_clause(
    "ledger.cycle.bumps-on-launch",
    "stated",
    "A child's cycle starts at 1, and only a resume that launches adds one.",
    [_spawn(), _wake(), _settle(), _wake(admitted=False), _wake(), _wake(), _settle(),
     _wake(), _evict(), _spawn(), _settle(), _wake(evicted_meanwhile=True)],
    rationale="Completions are told apart by their cycle, so a refused resume must not announce a "
    "run that never happened.",
    implemented_by=resume_retained,
)  # fmt: skip
RESUME_CAP = runtime_clause(
    "ledger.cycle.resume-cap",
    "stated",
    "A child is resumed eight times, and no more.",
    [_spawn(), _settle(), _wake(times=8), _settle(), _wake()],
    rationale="Agents that keep waking each other would otherwise spend without limit.",
    implemented_by=resume_retained,
)
ONE_FRAME = runtime_clause(
    "ledger.cycle.one-frame",
    "stated",
    "A deferred frame is held while its child is retained, and a wake cancels it permanently.",
    [_spawn(), _settle(defers_frame=True), _wake(admitted=False), _wake(), _settle(),
     _evict()],
    rationale="The parent must not be told that a child has finished after that child has been "
    "woken again.",
    implemented_by=SubagentRetainEntry.take_deferred_notify,
)  # fmt: skip
ROW_STATE = runtime_clause(
    "ledger.cycle.row-shows-state",
    "stated",
    "A row is `running` exactly while a run of that child is in flight, and `settled` from the "
    "end of its first.",
    [_spawn(), _settle(), _wake(), _settle(ending="failed"), _wake(), _settle(ending="raised"),
     _wake(), _abandon(), _spawn()],
    rationale="A resume is admitted by these flags, so a wrong one runs a child twice at once or "
    "never again.",
    implemented_by=SubagentRetainLedger.mark_settled,
)  # fmt: skip
RESUMES_SAME_CHILD = runtime_clause(
    "ledger.cycle.resumes-the-same-child",
    "stated",
    "A resume goes to the child's own runner and session with what was registered, or is told "
    "that the child is running or was evicted.",
    [_wake(), _settle(), _wake(), _wake(), _evict(), _wake()],
    rationale="Only its own runner has the child's session, and a sender needs to know whether to "
    "wait or to start anew.",
    implemented_by=resume_retained,
)
LEDGER_CLAUSES = (
    RUNNING_NEVER_EXPIRES, TTL_FROM_SETTLE, TIMER_EXPIRES, SWEEP_EXPIRES, SIZE_BOUNDED,
    SYNCHRONOUS_REMOVAL, RELEASES_ONCE, ABANDON_NEVER_RELEASES, FLUSHES_FRAME, TOMBSTONES,
    FAILURES_COUNTED, SINK_FAILURES, DISPOSAL, CYCLE, RESUME_CAP, ONE_FRAME, ROW_STATE,
    RESUMES_SAME_CHILD, OWN_TTL,
)  # fmt: skip

ONE_LEDGER_PER_SESSION = runtime_clause(
    "sessions.ledger.one-each",
    "stated",
    "A session has one ledger, configured by its first request. A look-up never creates one.",
    [_read(), _open(count=2), _read(), _read(which=1, or_create=True)],
    rationale="A message finds a child only in the ledger in which its spawn registered it.",
    implemented_by=SessionRetainLedgers.get_or_create,
)
SESSION_LRU = runtime_clause(
    "sessions.table.bounded-lru",
    "stated",
    "A 65th ledger disposes of the one that was least recently used, and a read counts as a use.",
    [_open(count=64), _read(), _open(), _read(which=1), _open(count=2), _end(), _open(count=2)],
    rationale="Sessions that never end must not accumulate, yet one that only resumes its "
    "children is still alive.",
    implemented_by=SessionRetainLedgers.get,
)
SESSION_END = runtime_clause(
    "sessions.ledger.ends-with-its-session",
    "stated",
    "A session that is released, or reaped by any hooked registry, loses its ledger and its "
    "children. Doing so again does nothing.",
    [_open(count=4), _end(), _end(), _read(), _end(which=1, reaped_by=0),
     _end(which=1, reaped_by=0), _end(which=2, reaped_by=1), _read(which=2)],
    rationale="Nobody can resume the children of a session that has ended, so they would only "
    "stay pinned.",
    implemented_by=SessionRetainLedgers.ensure_reap_hook,
)  # fmt: skip
SESSION_FAILURES = runtime_clause(
    "sessions.failures.reported",
    "stated",
    "A release that fails when a ledger is evicted or reaped is reported to that ledger's sink, "
    "with its trigger.",
    [_open(count=2, release_fails=True), _end(reaped_by=0), _open(count=64)],
    rationale="These disposals have no caller to raise to, so the sink is the only sign of a "
    "leaked session.",
    implemented_by=SubagentRetainLedger.dispose_all_detached,
)
SESSION_CLAUSES = (
    ONE_LEDGER_PER_SESSION, SESSION_LRU, SESSION_END, SESSION_FAILURES,
)  # fmt: skip
