import functools
import inspect

import pytest

from pytest_sema import Target
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.contracts.tool_results.clauses import get, put
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failures.shrinking import Shrinker
from pytest_sema.conformance.program import Case, ScheduleEntry


class CheckThenWrite:
    """A read of another ref adds a line to the next `put`, which shifts its preemption points."""

    def __init__(self):
        self.texts, self.has_missed = {}, False

    def put(self, ref, text):
        if ref not in self.texts:
            if self.has_missed:
                self.texts[ref] = text  # after a miss
            else:
                self.texts[ref] = text

    def get(self, ref):
        self.has_missed |= ref not in self.texts
        return self.texts.get(ref)


def pause_after_miss(actor, call):
    lines, first_line = inspect.getsourcelines(CheckThenWrite)
    line = next(n for n, text in enumerate(lines, first_line) if "# after a miss" in text)
    return ScheduleEntry(actor, f"test_race_shrinking.py:{line}", call=call)


WRITER, RIVAL = [put("first")], [put("second"), get()]


@pytest.mark.parametrize(
    ("actors", "schedule"),
    [
        ([[get("b")], WRITER, RIVAL], (ScheduleEntry(0), pause_after_miss(1, 0))),
        ([[get("b"), *WRITER], RIVAL], (pause_after_miss(0, 1),)),
    ],
    ids=["actor", "read"],
)
def test_shrinking_drops_what_only_the_schedule_needs(actors, schedule):
    with CaseExecutor(load_store(Target(CheckThenWrite, "tool_results"))) as executor:
        shrinker = Shrinker(
            executor, executor.run(Case([], actors, [get()], schedule)).counterexample
        )
        shrinker.shrink()
    shrunk = shrinker.best.case
    assert len(shrunk.actors) == 2
    assert sum(map(len, shrunk.actors)) == 3


class ConnectsOnFirstCall:
    def __init__(self):
        self.texts, self.is_connected = {}, False

    def send_request(self, request):
        if not self.is_connected:
            self.is_connected = True
            self.send_request(lambda: None)
        return request()  # each request

    def put(self, ref, text):
        if self.get(ref) is None:
            self.send_request(functools.partial(self.texts.update, {ref: text}))

    def get(self, ref):
        return self.send_request(functools.partial(self.texts.get, ref))


def test_shrinking_drops_a_read_that_only_connects_the_handle():
    lines, first_line = inspect.getsourcelines(ConnectsOnFirstCall)
    line = next(n for n, text in enumerate(lines, first_line) if "# each request" in text)
    schedule = (ScheduleEntry(0, f"test_race_shrinking.py:{line}", nth=2),)
    with CaseExecutor(load_store(Target(ConnectsOnFirstCall, "tool_results"))) as executor:
        case = Case([get()], [WRITER, RIVAL], [get()], schedule)
        shrinker = Shrinker(executor, executor.run(case).counterexample)
        shrinker.shrink()
    assert shrinker.best.case.steps == ()
