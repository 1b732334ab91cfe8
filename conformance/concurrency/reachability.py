"""The mutable objects that a store's code can reach, without running any of that code."""

import gc
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType, NoneType

from pytest_sema.conformance.concurrency.introspection import (
    get_class_module,
    get_namespace,
    has_method,
    has_type,
    is_extension_type,
)
from pytest_sema.conformance.config.own_code import OwnCode, get_installed_package
from pytest_sema.conformance.history import ENGINE_DIRECTORY

MAX_OBJECT_COUNT = 5000
_SCALAR_TYPES = (str, bytes, int, float, NoneType)
IMMUTABLE_TYPES = (*_SCALAR_TYPES, frozenset, re.Pattern, FunctionType, BuiltinFunctionType)
LOCK_TYPES = (threading.Lock, type(threading.RLock()))
# The garbage collector sees the whole state of these modules' extension types.
_TRANSPARENT_MODULES = frozenset({"builtins", "collections", "types", "functools", "_thread"})
# Their objects lead to state that is the whole process's.
_OPAQUE_PACKAGES = frozenset({"logging", "asyncio", "concurrent"})


def list_referenced_globals(frame: FrameType) -> list[object]:
    return [frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals]


def _get_module_file(module: object) -> str:
    file = get_namespace(module).get("__file__") if has_type(module, ModuleType) else None
    return file if type(file) is str else "<built in>"


def is_own_module(module: object, own_code: OwnCode) -> bool:
    return own_code[_get_module_file(module)]


def _is_opaque(cls: type, own_code: OwnCode) -> bool:
    """Whether its instances are a driver's, an extension's or the kit's. Using one is an effect."""
    name = get_class_module(cls) or ""
    if is_extension_type(cls):
        return name not in _TRANSPARENT_MODULES
    file = _get_module_file(sys.modules.get(name))
    is_library = file.startswith(ENGINE_DIRECTORY) or get_installed_package(file)
    return name.partition(".")[0] in _OPAQUE_PACKAGES or bool(is_library and not own_code[file])


def _list_members(owner: object) -> list[object]:
    return [value for name, value in get_namespace(owner).items() if name[:2] != "__"]


class MemorySnapshot:
    """What `roots` reach, short of the inside of opaque objects, and of the ids in `excluded`.

    It `is_complete` unless there are too many objects, or one whose changes cannot be seen. It
    keeps alive no opaque object and none with a finalizer, since freeing one may release a lock.
    """

    def __init__(
        self, roots: Iterable[object], own_code: OwnCode, excluded: Iterable[int] = ()
    ) -> None:
        self.ids = set(excluded)
        self.locks: list[threading.Lock] = []
        self.is_complete = True
        self._objects: list[object] = []
        self._own_code = own_code
        self._opaque_types: dict[int, bool] = {}
        pending = list(roots)
        while pending and len(self.ids) <= MAX_OBJECT_COUNT:
            item = pending.pop()
            if has_type(item, FunctionType):
                pending += self._list_captured(item)  # type: ignore[arg-type]
            elif id(item) not in self.ids and not has_type(item, IMMUTABLE_TYPES):
                pending += self._add_object(item)
        self.is_bounded = not pending
        self.is_complete &= self.is_bounded
        self._referent_ids: list[int] = []
        self._immutables: list[object] = []  # so that a new value cannot get the id of an old one
        self._add_referents(self._objects)

    def __len__(self) -> int:
        return len(self._referent_ids)

    def has_changed(self) -> bool:
        return not self.is_complete or (
            [*map(id, gc.get_referents(*self._objects))] != self._referent_ids
        )

    def watch_shallowly(self, namespace: object) -> None:
        """Notice when a name in `namespace` is rebound."""
        self._objects.append(namespace)
        self._add_referents([namespace])

    def _add_referents(self, objects: list[object]) -> None:
        referents = gc.get_referents(*objects)
        self._referent_ids += map(id, referents)
        self._immutables += [item for item in referents if issubclass(type(item), _SCALAR_TYPES)]

    def _list_captured(self, function: FunctionType) -> Iterator[object]:
        if self._own_code[function.__code__.co_filename]:
            yield from function.__closure__ or ()
            yield from function.__defaults__ or ()

    def _add_object(self, item: object) -> list[object]:
        """Returns the objects to visit next."""
        if has_type(item, (type, ModuleType)):
            is_class = has_type(item, type)
            module = sys.modules.get(get_class_module(item) or "") if is_class else item
            if not is_own_module(module, self._own_code):
                return []
            self.ids.add(id(item))
            referents = gc.get_referents(item)
            self._objects += [referent for referent in referents if type(referent) is dict][:1]
            return [*_list_members(item), *(r for r in referents if has_type(r, type))]
        self.ids.add(id(item))
        cls = type(item)
        if (is_opaque := self._opaque_types.get(id(cls))) is None:
            is_opaque = self._opaque_types[id(cls)] = _is_opaque(cls, self._own_code)
        if has_type(item, LOCK_TYPES):
            self.locks.append(item)  # type: ignore[arg-type]
        if is_opaque:
            # An item of an extension type, such as a `dbm` database, is read with no event.
            self.is_complete &= not (is_extension_type(cls) and has_method(cls, "__setitem__"))
            return []
        if has_type(item, (bytearray, memoryview)) or has_method(cls, "__del__"):
            self.is_complete = False
        else:
            self._objects.append(item)
        return gc.get_referents(item)
