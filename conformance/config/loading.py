"""Loading a store's factory from `module:name` or `path/to/file.py:name`."""

import difflib
import importlib
import importlib.util
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_sema.conformance.config.backends import bind_attribute
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.history import Raised

type Factory = Callable[..., Any]
_SYNTAX_HINT = "write it as module:name or path/to/file.py:name"


def load_factory(target: str, directory: Path) -> Factory:
    """Modules in `directory` are found without PYTHONPATH, and relative paths start there."""
    location, _, name = (part.strip() for part in target.rpartition(":"))
    if not location or not all(part.isidentifier() for part in name.split(".")):
        # A malformed `target` may be a DSN with a password.
        label = repr(target) if re.fullmatch(r"[\w./\\: -]*", target) else "the store"
        raise UnusableError(f"{label} does not name a factory: {_SYNTAX_HINT}.")
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        is_file = location.endswith(".py") or "/" in location
        module = (
            _import_file(directory / Path(location).expanduser())
            if is_file
            else _import_module(location)
        )
    except UnusableError:
        raise
    except (Exception, SystemExit) as error:
        raised = Raised.from_exception(error)
        message = f"importing {location} raised {raised.summary}\n{raised.traceback}"
        raise UnusableError(f"{message.rstrip()}\nFix that error first.") from None
    factory: object = module
    parts = name.split(".")
    for index, part in enumerate(parts):
        if callable(factory) and not callable(getattr(factory, part, None)):
            return bind_attribute(factory, ".".join(parts[index:]))
        if not hasattr(factory, part):
            raise UnusableError(f"{location} has no {name!r}.{_suggest_factory(module, name)}")
        factory = getattr(factory, part)
    if not callable(factory):
        raise UnusableError(
            f"{target} is not callable: name a class, or a function that makes one."
        )
    return factory


def suggest_alternative(name: str, choices: list[str]) -> str:
    matches = difflib.get_close_matches(name, choices, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def _suggest_factory(module: ModuleType, name: str) -> str:
    public = {
        key: value
        for key, value in vars(module).items()
        if callable(value) and not key.startswith("_")
    }
    defined = [key for key in public if getattr(public[key], "__module__", "") == module.__name__]
    definitions = ", ".join(defined) or "nothing"
    return suggest_alternative(name, list(public)) or f" It defines: {definitions}."


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    raise UnusableError(
        f"there is no module {name!r}: install it, run pytest from its parent directory, "
        "or give its path, as in path/to/file.py:name."
    )


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    if not path.is_file() or path.suffix != ".py":
        raise UnusableError(f"there is no Python file {path}: {_SYNTAX_HINT}.")
    # A file in a package is imported as part of it, so that its relative imports work.
    root, parts = path.parent, [path.stem] if path.stem != "__init__" else []
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    name = ".".join(parts)
    existing_spec = None if "." in path.stem else importlib.util.find_spec(name)
    if (
        existing_spec is not None
        and existing_spec.origin
        and Path(existing_spec.origin).resolve() == path
    ):
        return importlib.import_module(name)

    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path))}"  # avoids a name collision
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
