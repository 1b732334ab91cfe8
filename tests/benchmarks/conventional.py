"""Hypothesis machines as they are usually written, to measure the kit against.

Each has one rule per method, Bundles for ids, `text` and `builds` for arguments, and Hypothesis's
own shrinking. For a fair comparison, the kit's model checks their calls, so they miss a fault only
because of what they generate, and they call the store without a worker thread.
"""

import asyncio
import contextlib
import string
import time

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, rule, run_state_machine_as_test

from pytest_sema.conformance.checks.generation import StopGeneration
from pytest_sema.conformance.concurrency.workers import run_synchronously
from pytest_sema.conformance.contract import Violation
from pytest_sema.conformance.execution.caller import Caller
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.oracle.sequential import SequentialChecker
from pytest_sema.conformance.program import OPEN, Case, Step, advance, step

IDS = st.text(string.ascii_letters + string.digits + "_-", min_size=1, max_size=12)
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\x00"), max_size=20)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=4,
)
COUNTS = st.integers(0, 2**40)
STATUSES = st.sampled_from(["running", "completed", "failed"])
RESULTS = st.builds(
    dict,
    taskId=IDS,
    sessionId=IDS,
    status=st.sampled_from(["completed", "failed"]),
    result=TEXT,
    structuredOutput=JSON,
    stats=st.builds(dict, tokens=COUNTS),
)
RUN_FIELDS = st.fixed_dictionaries(
    {
        "status": STATUSES,
        "createdAt": COUNTS,
        "startedAt": COUNTS,
        "phases": st.lists(st.builds(dict, title=TEXT), max_size=2),
        "agents": st.lists(st.builds(dict, output=JSON), max_size=1),
        "stats": st.builds(dict, tokens=COUNTS, nested=st.builds(dict, tokens=COUNTS)),
    },
    optional={"endedAt": COUNTS, "name": TEXT, "originatingSessionId": IDS},
)


class ConventionalMachine(RuleBasedStateMachine):
    ids, scopes = Bundle("ids"), Bundle("scopes")

    def __init__(self, search):
        super().__init__()
        self.search, self.subject = search, search.executor.subject
        self.instance = search.executor.open_instance(Case())
        self.caller = Caller(self.instance, timeout=60)
        self.checker = SequentialChecker(self.subject.contract, self.instance.limits)
        self.loop = asyncio.new_event_loop() if self.subject.capabilities.on_loop else None
        self.step_count = 0
        self.run_coroutine(self.caller.perform(Step(OPEN, {}), {}))

    def run_coroutine(self, coroutine):
        return (
            self.loop.run_until_complete(coroutine) if self.loop else run_synchronously(coroutine)
        )

    def run_step(self, action):
        search = self.search
        if time.monotonic() > search.deadline:
            raise StopGeneration
        if self.subject.filter_offered([action]):
            args = self.subject.contract.resolve(self.checker.states[0], action)
            self.step_count += 1
            search.call_count += 1
            try:
                self.checker.accept(self.run_coroutine(self.caller.perform(action, args)))
            except Violation:
                search.failure_time = search.failure_time or time.monotonic()
                search.step_count = self.step_count
                raise

    def teardown(self):
        self.run_coroutine(
            self.instance.get_handle(0).close(destroy=self.subject.capabilities.can_destroy)
        )
        self.instance.was_opened = False
        self.instance.close()
        if self.loop:
            self.loop.close()

    @rule(target=ids, name=IDS)
    def add_id(self, name):
        return name

    @rule(target=scopes, name=IDS)
    def add_scope(self, name):
        return name


ID, SCOPE = ConventionalMachine.ids, ConventionalMachine.scopes


class JournalMachine(ConventionalMachine):
    @rule(run=ID, scope=SCOPE, ordinal=st.integers(0, 20), digest=IDS, result=RESULTS)
    def append(self, run, scope, ordinal, digest, result):
        entry = {"callKey": f"{ordinal}:{digest}", "result": result}
        self.run_step(step("append", run_id=run, scope=scope, entry=entry))

    @rule(run=ID, scope=SCOPE)
    def load(self, run, scope):
        self.run_step(step("load", run_id=run, scope=scope))

    @rule(source=ID, run=ID, scope=SCOPE)
    def claim(self, source, run, scope):
        self.run_step(step("resume_claim", source_run_id=source, new_run_id=run, scope=scope))

    @rule(source=ID, run=ID, scope=SCOPE)
    def release(self, source, run, scope):
        self.run_step(
            step("release_resume_claim", source_run_id=source, new_run_id=run, scope=scope)
        )

    @rule(ms=st.integers(0, 1_200_000))
    def advance_clock(self, ms):
        if not self.instance.limits.real_time:
            self.run_step(advance(ms))


class RunsMachine(ConventionalMachine):
    @rule(run=ID, scope=SCOPE, fields=RUN_FIELDS)
    def put(self, run, scope, fields):
        self.run_step(step("put", run_id=run, run={"id": run, "scope": scope, **fields}))

    @rule(run=ID)
    def get(self, run):
        self.run_step(step("get", run_id=run))

    @rule(run=ID, scope=SCOPE, fields=RUN_FIELDS, rev=st.none() | st.integers(0, 3))
    def update(self, run, scope, fields, rev):
        record = {"id": run, "scope": scope, **fields}
        self.run_step(step("update", run_id=run, scope=scope, run=record, expect_rev=rev))

    @rule(scope=SCOPE, status=st.none() | STATUSES, limit=st.none() | st.integers(0, 3))
    def list_by_scope(self, scope, status, limit):
        self.run_step(step("list_by_scope", scope=scope, status=status, limit=limit))

    @rule(scope=SCOPE, now=COUNTS, age=st.none() | COUNTS, keep=st.none() | st.integers(0, 3))
    def reap(self, scope, now, age, keep):
        self.run_step(step("reap", scope=scope, now=now, max_age_ms=age, keep=keep))


MACHINES = {"journal": JournalMachine, "runs": RunsMachine}


class ConventionalSearch:
    """One run of the machine. `step_count` is the length of the last failing program, if any."""

    def __init__(self, subject, seconds, seed, *, shrink=True):
        self.call_count, self.step_count, self.failure_time = 0, None, None
        phases = ["generate", "shrink"] if shrink else ["generate"]
        settings = hypothesis.settings(
            max_examples=10**6,
            phases=phases,
            database=None,
            deadline=None,
            derandomize=False,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        start_time = time.monotonic()
        self.deadline = start_time + seconds
        with (
            CaseExecutor(subject) as self.executor,
            contextlib.suppress(StopGeneration, Violation, hypothesis.errors.Flaky),
        ):
            make_machine = hypothesis.seed(seed)(lambda: MACHINES[subject.contract.kind](self))
            run_state_machine_as_test(make_machine, settings=settings)
        self.seconds = time.monotonic() - start_time
