"""Values and exceptions that no store should produce, and a store that produces them."""

import collections
import decimal
import functools
import itertools
import weakref

from pytest_sema.reference import SqliteWorkflowRunStore


def raise_error(*args, **kwargs):
    raise RuntimeError("detached")


def make_raising(base, method, *args):
    return type("Raising", (base,), {method: raise_error})(*args)


def make_nested(depth, width=1, container=list):
    return functools.reduce(lambda inner, _: container([inner] * width), range(depth), [0])


def make_cycle(reference_count):
    record = {}
    record["children"] = [{"parent": record} for _ in range(reference_count)]
    return record


class InfiniteList(list):
    def __iter__(self):
        return itertools.repeat(0)


class WrappingDict(dict):
    def items(self):
        return [(key, WrappingDict(self)) for key in "ab"]


MALFORMED_VALUES = {
    "cycle": lambda: make_cycle(1),
    "two back-references": lambda: make_cycle(2),
    "shared lists": lambda: make_nested(40, 2),
    "shared tuples": lambda: make_nested(40, 2, tuple),
    "shared deques": lambda: make_nested(40, 2, collections.deque),
    "shared string": lambda: ["x" * 2**20] * 10_000,
    "1,500 deep": lambda: make_nested(1500),
    "100,000 deep": lambda: make_nested(100_000),
    "infinite list": InfiniteList,
    "infinite tree": WrappingDict,
    "huge integer": lambda: 10**5000,
    "huge key": lambda: {10**5000: 1},
    "huge integer in a set": lambda: {10**5000},
    "integer key": lambda: {1: 1},
    "tuple key": lambda: {(1, 2): 1},
    "unhashable key": lambda: type("Pairs", (dict,), {"items": lambda self: [([], 1)]})(),
    "nan": lambda: float("nan"),
    "infinity": lambda: float("inf"),
    "bytes": lambda: b"text",
    "set": lambda: {"a"},
    "tuple": lambda: ("a",),
    "decimal": lambda: decimal.Decimal(1),
    "generator": lambda: (character for character in "ab"),
    "dead proxy": lambda: weakref.proxy(InfiniteList()),
    "list whose __iter__ raises": lambda: make_raising(list, "__iter__"),
    "dict whose items raises": lambda: make_raising(dict, "items"),
    **{
        f"{method} raises": functools.partial(make_raising, object, method)
        for method in ("__repr__", "__str__", "__eq__", "__hash__", "__len__", "__iter__")
    },
}

MALFORMED_ERRORS = {
    "str raises": lambda: make_raising(Exception, "__str__"),
    "code raises": lambda: type("Coded", (Exception,), {"code": property(raise_error)})(),
    "huge integer": lambda: KeyError(10**5000),
    "deep argument": lambda: ValueError(make_nested(100_000)),
    "shared argument": lambda: ValueError(make_nested(40, 2)),
    "long message": lambda: ValueError("x" * 2**20),
}


class MalformedStore(SqliteWorkflowRunStore):
    """`get` returns the malformed value, or raises the malformed error, that the id names."""

    def get(self, run_id):
        if run_id.startswith("error"):
            raise list(MALFORMED_ERRORS.values())[int(run_id.removeprefix("error"))]()
        run = super().get(run_id)
        if run and run_id.startswith("value"):
            run["name"] = list(MALFORMED_VALUES.values())[int(run_id.removeprefix("value"))]()
        return run
