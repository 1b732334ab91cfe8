"""A new store kind, a set of named counters, and a store of that kind. Use it as a conftest.py."""

import threading

from pytest_sema import Target
from pytest_sema.conformance.contract import Clause, Command, Need, Ruling, Violation
from pytest_sema.conformance.contracts.common import define_contract
from pytest_sema.conformance.program import step
from pytest_sema.conformance.shapes import ID

BUMP, READ = step("bump", name="a"), step("read", name="a")

ADDS_ONE = Clause("counter.bump.adds-one", "derived", "A bump returns one more.", [BUMP, BUMP])
CURRENT = Clause("counter.read.current", "derived", "A read gives the count.", [BUMP, READ])
ATOMIC = Clause(
    "counter.bump.atomic",
    "derived",
    "Overlapping bumps are all counted.",
    needs=(Need.OVERLAP,),
    marker="sema_race",
    rationale="Callers use the count as a unique sequence number.",
)


def judge_bump(counts, call, limits):
    name = call.args["name"]
    count = counts.get(name, 0) + 1
    if not call.blind and call.result != count:
        raise Violation(ADDS_ONE.id, str(count))
    return Ruling([counts | {name: count}], [ADDS_ONE.id])


def judge_read(counts, call, limits):
    count = counts.get(call.args["name"], 0)
    if not call.blind and call.result != count:
        raise Violation(CURRENT.id, str(count))
    return Ruling([counts], [CURRENT.id])


def roll_arguments(dice, cast):
    return {"name": dice.pick(cast.ids)}


class Counters:
    def __init__(self):
        self._counts = {}
        self._lock = threading.Lock()

    def bump(self, name):
        with self._lock:
            self._counts[name] = self._counts.get(name, 0) + 1
            return self._counts[name]

    def read(self, name):
        return self._counts.get(name, 0)


COUNTER = define_contract(
    "counter",
    clauses=[ADDS_ONE, CURRENT, ATOMIC],
    commands=[
        Command("read", judge_read, roll_arguments, {"name": ID}, rivals=[READ]),
        Command(
            "bump",
            judge_bump,
            roll_arguments,
            {"name": ID},
            writes=True,
            rivals=[BUMP],
            atomic=ATOMIC.id,
        ),
    ],
    tour=[BUMP, step("read", name="b"), step("bump", name="b"), READ],
    showcase=[BUMP, READ],
    initial={},
    audit=lambda steps: [step("read", **write.args) for write in steps if write.op == "bump"],
    starts={"rows": [[], [BUMP]]},
    reference_store=Counters,
)


def pytest_sema_contracts():
    return [COUNTER]


def pytest_sema_stores():
    return [Target(Counters)]
