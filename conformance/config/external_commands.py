"""Parsing the `--sema-store` value of a foreign store into the command that runs it."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import NoReturn

import attrs

from pytest_sema.conformance.config.naming import to_camel_case, to_options_object
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.conformance.errors import UnusableError

_ADAPTER = Path(__file__).parents[1] / "handles" / "adapter.mjs"
_EXEC_PREFIX = "exec:"
_VENV_PATTERN = re.compile(r"venv:(.+):([\w.]+:[\w.]+)")
_MODULE_PATTERN = re.compile(r"(.+\.[cm]?[jt]s)(?::([\w$.]+))?")


@attrs.frozen
class ExternalCommand:
    """Replaces the factory of a foreign store. `export` is set if an adapter loads it."""

    name: str
    command: tuple[str, ...]
    directory: Path
    file: Path | None = None
    export: str | None = None

    def with_attribute(self, attribute: str) -> ExternalCommand:
        if self.export is None:
            raise UnusableError("an exec: command serves one store, so it has no attribute.")
        export, name = f"{self.export}.{attribute}", f"{self.name}.{attribute}"
        return attrs.evolve(self, name=name, command=(*self.command[:-1], export), export=export)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnusableError(f"{self.name} runs in a process of its own, so Python cannot call it.")


def find_external_command(text: str, directory: Path) -> ExternalCommand | None:
    """`None` if the text names neither a JavaScript or TypeScript file nor an `exec:` command."""
    module = _MODULE_PATTERN.fullmatch(text)
    if text.startswith(_EXEC_PREFIX):
        command = _parse_command(text, directory)
    elif venv := _VENV_PATTERN.fullmatch(text):
        command = _make_venv_command(
            text, directory / Path(venv[1]).expanduser(), venv[2], directory
        )
    elif module and not _is_python_module(module[1], directory):
        file = (directory / Path(module[1]).expanduser()).resolve()
        command = _make_node_command(text, file, module[2] or "default", directory)
    else:
        return None
    if os.name != "posix":
        raise UnusableError("a store in another language needs Linux or macOS.")
    return command


def _is_python_module(name: str, directory: Path) -> bool:
    """`stores.ts` may also be the module `ts` of a package."""
    path = directory.joinpath(*name.split("."))
    return "/" not in name and (path.is_dir() or path.with_suffix(".py").is_file())


def _make_node_command(text: str, file: Path, export: str, directory: Path) -> ExternalCommand:
    if not file.is_file():
        raise UnusableError(f"there is no file {file}: write it as path/to/store.mjs:Export.")
    if (node := shutil.which("node")) is None:
        raise UnusableError(f"{text} needs Node 26 or later, and there is no `node` on PATH.")
    return ExternalCommand(text, (node, str(_ADAPTER), str(file), export), directory, file, export)


def _make_venv_command(text: str, venv: Path, target: str, directory: Path) -> ExternalCommand:
    if not (python := venv / "bin" / "python").is_file():
        raise UnusableError(f"there is no {python}: write it as venv:path/to/venv:module:name.")
    keyword_methods: dict[str, tuple[int, dict[str, str]]] = {}
    for command in (*contract.commands.values() for contract in BUILT_IN):
        if names := {name.rstrip("?"): name.rstrip("?") for name in command.keywords}:
            method = to_camel_case(command.name)
            keyword_methods.setdefault(method, (len(command.positional), {}))
            keyword_methods[method][1].update(to_options_object(names))
    # With -I, neither PYTHONPATH nor the working directory can shadow the installed release.
    adapter = (str(python), "-I", str(_ADAPTER.with_name("venv_adapter.py")))
    return ExternalCommand(
        text, (*adapter, json.dumps(keyword_methods), target), directory, export=target
    )


def _parse_command(text: str, directory: Path) -> ExternalCommand:
    try:
        program, *arguments = shlex.split(text.removeprefix(_EXEC_PREFIX))
    except ValueError:
        raise UnusableError(
            "exec: has no command, or has an unclosed quote: write it as 'exec:./my-store --flag'."
        ) from None
    executable = shutil.which(directory / Path(program).expanduser() if "/" in program else program)
    if executable is None:
        raise UnusableError(
            f"cannot run {program}: there is no such file, or it is not executable."
        )
    return ExternalCommand(text, (str(executable), *arguments), directory)
