"""Detecting side effects of a call on a lock, file, server or clock.

Preemption points between two side effects are equivalent to other processes, so most schedules can
be pruned. The analysis is conservative: an unknown operation counts as a side effect.
"""

import dis
import functools
import inspect
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any

from pytest_sema.conformance.concurrency.introspection import (
    get_class_module,
    get_namespace,
    has_type,
)

_PURE_MODULES = frozenset(
    {"builtins", "math", "binascii", "zlib", "itertools", "unicodedata", "marshal", "sys"}
    | {"_json", "_hashlib", "_operator", "_functools", "_collections", "_codecs", "_struct"}
    | {"_abc", "_blake2", "_sha2", "_stat", "re", "collections", "orjson"}
)
_IMPURE_BUILTINS = frozenset({"open", "print"})
_PURE_FUNCTIONS = frozenset({"fspath", "getpid", "get_ident", "_path_normpath"})
# An item assignment emits no call event if its object has a C type.
_OPAQUE_INSTRUCTIONS = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_CACHED_FUNCTION_TYPE: type = type(functools.cache(len))
BUILTIN_TYPES = (BuiltinFunctionType, MethodDescriptorType)


@functools.lru_cache(maxsize=1024)
def _find_opaque_lines(code: CodeType) -> frozenset[int | None]:
    return frozenset(
        instruction.positions.lineno
        for instruction in dis.get_instructions(code)
        if instruction.opname in _OPAQUE_INSTRUCTIONS and instruction.positions
    )


class EffectDetector:
    """`has_io` is set by every effect but the use of a lock whose state the tracer can see."""

    def __init__(self) -> None:
        self.has_io = False
        self._has_effect = True
        self._opaque_line: int | None = None

    def restart(self, frame: FrameType) -> None:
        self._has_effect = self.has_io = False
        is_opaque = frame.f_lineno in _find_opaque_lines(frame.f_code)
        self._opaque_line = frame.f_lineno if is_opaque else None

    def record_call(self, *, pure: bool) -> None:
        if not pure:
            self._has_effect = self.has_io = True

    def record_lock_use(self) -> None:
        self._has_effect = True

    def record_builtin_call(self, function: object) -> None:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if has_type(owner, ModuleType):
            module = get_namespace(owner).get("__name__")
        else:
            owner_type = owner if has_type(owner, type) else type(owner)
            module = get_class_module(getattr(function, "__objclass__", owner_type))
        pure = (module in _PURE_MODULES and name not in _IMPURE_BUILTINS) or name in _PURE_FUNCTIONS
        self.record_call(pure=pure)

    def record_callee(self, callee: Any) -> None:
        """Covers the other callables that run no Python frame: C types, Cython, `ctypes`."""
        if has_type(callee, _CACHED_FUNCTION_TYPE):
            callee = callee.__wrapped__
        if has_type(callee, FunctionType):
            return
        callee_type = callee if has_type(callee, type) else type(callee)
        if get_class_module(callee_type) not in _PURE_MODULES:
            constructor = inspect.getattr_static(callee_type, "__init__")
            self.record_call(pure=callee_type is callee and has_type(constructor, FunctionType))

    def record_point(self, frame: FrameType) -> bool:
        """Returns whether there has been an effect since the last point."""
        self.record_call(pure=self._opaque_line in (None, frame.f_lineno))
        return self._has_effect
