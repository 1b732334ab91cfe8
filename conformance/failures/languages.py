"""A failing program's statements, in Python or in JavaScript."""

import functools
import operator
import os
import re
from collections.abc import Mapping, Sequence

from pytest_sema.conformance.config.external_commands import ExternalCommand
from pytest_sema.conformance.config.naming import (
    remove_absent_fields,
    to_camel_case,
    to_options_object,
)
from pytest_sema.conformance.config.store_config import DEFAULT_ARGUMENTS, KIT_PARAMETERS
from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.config.time_mode import TimeMode
from pytest_sema.conformance.contract import FACTORY_DEFAULT, Contract
from pytest_sema.conformance.contracts.interop import PEER_HANDLES, is_peer_step, uses_peer
from pytest_sema.conformance.execution.counterexample import Counterexample
from pytest_sema.conformance.execution.peers import get_peer
from pytest_sema.conformance.literals import NOISE_POWER, NOISE_SOURCE, format_literal
from pytest_sema.conformance.program import ADVANCE, CLOSE, OPEN, Case, Step
from pytest_sema.conformance.support.redaction import is_password_name, may_be_secret, redact_target
from pytest_sema.conformance.values import Record, clone

_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_TOKEN = re.compile(rf"(?<!\w)(f?)({_STRING})(?: \* (\d+))?(: )?|\b(?:True|False|None)\b")
_NOISE = re.compile(rf"{_STRING}|{re.escape(NOISE_SOURCE)}\[(\d+):(\d+)\]")
_BRACKET = re.compile(rf"{_STRING}|\[|(?: for _ in range\((\d+)\))?\]")
_ESCAPE = re.compile(r"\\(?:U([0-9a-f]{8})|.)")
_UNDEFINED = sentinel("_UNDEFINED", repr="undefined")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCRAMBLE = (
    "const scramble = (v) => v instanceof Object && "
    "(Object.values(v).forEach(scramble), v.push?.({}) ?? (v.scrambled = true));"
)


def get_environment_name(option: str) -> str:
    return re.sub(r"\W", "_", option).upper()


def select_language(subject: StoreUnderTest, case: Case) -> Python:
    """Only a `sandbox` can run a program whose store, setup and peer differ in language."""
    config = subject.config
    parts = [config, *filter(None, [config.setup, config.peer if uses_peer(case) else None])]
    if (command := config.external_command) is None:
        return Python(subject)
    is_lone_exec = len(parts) == 1 and command.export is None
    is_node = all(part.external_command and part.external_command.file for part in parts)
    return JavaScript(subject, command) if is_node or is_lone_exec else Python(subject)


def format_step(
    contract: Contract | None,
    step: Step,
    args: Record,
    store: str,
    variables: Mapping[str, str] | None = None,
) -> str:
    """One step as Python. `variables` replace the values of the arguments that they name."""
    if step.op == ADVANCE:
        return f"box.clock.advance({args['ms']:_})"
    if step.op == OPEN:
        return f"{store} = box.open{'_peer' * is_peer_step(step)}()"
    if step.op == CLOSE:
        return f"box.close({store})"
    values = {k: format_literal(v, in_loop=bool(step.rounds)) for k, v in args.items()} | dict(
        variables or {}
    )
    positional = (
        [values.pop(name) for name in contract.commands[step.op].positional] if contract else []
    )
    keywords = [f"{name}={value}" for name, value in values.items()]
    return f"{store}.{step.op}({', '.join(positional + keywords)})"


class Python:
    """The templates are for `str.format`. `translate_literals` takes text with Python literals."""

    indent = "    "
    comment_template = "{}  # {}"
    elision_template = "...  # {}"
    assignment_template = "{} = {}"
    loop_template = "for i in range({}): {}"
    unchecked_template = "box.unjudged(lambda: {})"
    try_template = "{}"
    object_option_template = "{0}"
    empty_body: Sequence[str] = ("pass",)

    def __init__(self, subject: StoreUnderTest) -> None:
        self._subject = subject

    def translate_literals(self, python: str) -> str:
        return python

    def format_method(self, op: str) -> str:
        return op

    def format_argument(self, step: Step, name: str, value: object) -> str:
        return format_literal(value)

    def format_call(
        self, step: Step, args: Record, store: str, variables: Mapping[str, str]
    ) -> str:
        return format_step(self._subject.contract, step, args, store, variables)

    def format_header(
        self, counterexample: Counterexample, body: Sequence[str], stores: Sequence[str]
    ) -> list[str]:
        imports = "sandbox, scramble" if any("scramble(" in line for line in body) else "sandbox"
        lines = [
            f"from pytest_sema import {imports}",
            f"with {self._format_sandbox_call(counterexample)} as box:",
        ]
        return ["import os"] * ("os.environ" in lines[1]) + lines

    def _format_sandbox_call(self, counterexample: Counterexample) -> str:
        subject, settings = self._subject, counterexample.case.settings
        name = subject.config.target.name
        arguments = ["factory" if "<" in name else repr(name), repr(subject.contract.kind)]
        peer = subject.config.peer if uses_peer(counterexample.case) else None
        for role, part in (("setup", subject.config.setup), ("peer", peer)):
            if part is not None:
                part_name = part.target.name
                arguments.append(f"{role}={role if '<' in part_name else repr(part_name)}")
        options = self._format_options("os.environ[{!r}]")
        arguments += [f"{option}={value}" for option, value in options.items()]
        arguments += [
            f"{k}={value}"
            for k, value in settings.items()
            if k in subject.parameters or value == FACTORY_DEFAULT
        ]
        if subject.capabilities.persistent:
            arguments.append("disposable=True")
        if {*counterexample.case.remote} - {*PEER_HANDLES} and not counterexample.is_concurrent:
            arguments.append("processes=True")
        return f"sandbox({', '.join(arguments)})"

    def _format_options(self, environment_template: str) -> dict[str, str]:
        def format_option(option: str, value: object) -> str:
            from_environment = environment_template.format(get_environment_name(option))
            if isinstance(value, str):
                return from_environment if may_be_secret(option, value) else format_literal(value)
            if isinstance(value, int | float | None) and not is_password_name(option):
                return self.translate_literals(format_literal(value))
            return self.object_option_template.format(option, from_environment)

        values = {**part.list_bound_values() for part in self._subject.config.list_parts()}
        return {
            name: format_option(name, v) for name, v in values.items() if name not in KIT_PARAMETERS
        }


class JavaScript(Python):
    """The notation of the TypeScript declarations. It is also used for `exec:` stores."""

    indent = ""
    comment_template = "{}  // {}"
    elision_template = "// {}"
    assignment_template = "var {} = {}"
    loop_template = "for (let i = 0; i < {}; i++) {}"
    unchecked_template = "{}"
    try_template = "try {{ {} }} catch {{}}"
    object_option_template = "JSON.parse({1})"
    empty_body = ()

    def __init__(self, subject: StoreUnderTest, command: ExternalCommand) -> None:
        super().__init__(subject)
        self._command = command

    def translate_literals(self, python: str) -> str:
        text = _translate_comprehensions(_NOISE.sub(_translate_noise, python))
        return _TOKEN.sub(_translate_token, text)

    def format_method(self, op: str) -> str:
        return to_camel_case(op)

    def format_argument(self, step: Step, name: str, value: object) -> str:
        shape = self._subject.contract.commands[step.op].positional.get(name, {})
        value = clone(value)
        for *path, last in list(remove_absent_fields(shape, value)):
            functools.reduce(operator.getitem, path, value)[last] = _UNDEFINED
        return self.translate_literals(format_literal(value, in_loop=bool(step.rounds)))

    def format_call(
        self, step: Step, args: Record, store: str, variables: Mapping[str, str]
    ) -> str:
        capabilities = self._get_implementation(store).capabilities
        if step.op == ADVANCE:
            if self._subject.capabilities.time_mode is TimeMode.VIRTUAL:
                return f"now += {args['ms']:_}"
            return f"await new Promise((done) => setTimeout(done, {args['ms']:_}))"
        if step.op == OPEN:
            new = "new " * capabilities.is_class
            built = f"await {new}{self._get_factory_name(store)}(options)"
            if attribute := capabilities.attribute:
                return f"{store} = ({store}Backend = {built}).{attribute}"
            return f"{store} = {built}"
        if step.op == CLOSE:
            return f"await {store}{'Backend' * bool(capabilities.attribute)}.close?.()"
        values = {k: variables.get(k) or self.format_argument(step, k, v) for k, v in args.items()}
        arguments = [
            values.pop(name) for name in self._subject.contract.commands[step.op].positional
        ]
        arguments += [_format_object(to_options_object(values))] * bool(values)
        return f"await {store}.{to_camel_case(step.op)}({', '.join(arguments)})"

    def _get_implementation(self, store: str) -> StoreUnderTest:
        """`store` is the variable that holds a handle."""
        return (store == "peer" and get_peer(self._subject)) or self._subject

    def _get_factory_name(self, store: str) -> str:
        subject = self._get_implementation(store)
        command, attribute = subject.config.external_command, subject.capabilities.attribute
        export = ((command and command.export) or "open").removesuffix(f".{attribute}")
        if store == "peer":  # two releases export the same name
            return re.sub(r"^[^.]+", "Peer", export)
        return re.sub(r"^default\b", "Store", export)

    def _format_specifier(self, command: ExternalCommand) -> str:
        assert command.file is not None
        path = os.path.relpath(command.file, self._command.directory)
        return repr(path if path.startswith("../") else f"./{path}")

    def _format_import(self, store: str) -> str:
        command = self._get_implementation(store).config.external_command
        assert command is not None
        export = (command.export or "").partition(".")[0]
        name = self._get_factory_name(store).partition(".")[0]
        binding = name if name == export else f"{export} as {name}"
        import_clause = name if export == "default" else f"{{ {binding} }}"
        return f"import {import_clause} from {self._format_specifier(command)}"

    def _format_setup(self) -> list[str]:
        if (setup := self._subject.config.setup) is None:
            return []
        command = setup.external_command
        assert command is not None
        module = f"(await import({self._format_specifier(command)}))"
        return [f"await (await {module}.{command.export}(options))?.next?.()"]

    def format_header(
        self, counterexample: Counterexample, body: Sequence[str], stores: Sequence[str]
    ) -> list[str]:
        subject, command = self._subject, self._command
        is_virtual = subject.capabilities.time_mode is TimeMode.VIRTUAL
        settings = DEFAULT_ARGUMENTS | counterexample.case.settings
        options = {
            "path": "mkdtempSync('/tmp/sema-')",
            "namespace": "`sema_${Date.now()}`",
            "clock": "() => now" if is_virtual else "Date.now",
            **{
                to_camel_case(name): str(value)
                for name, value in settings.items()
                if value != FACTORY_DEFAULT
            },
            **self._format_options("process.env.{}"),
        }
        if command.file is None or command.export is None:
            name = redact_target(command.name)
            lines = [f"// The calls that {name} was sent, in the declarations' notation"]
        else:
            lines = [
                "import { mkdtempSync } from 'node:fs'",
                self._format_import("store"),
                *([self._format_import("peer")] if "peer" in stores else []),
                *[_SCRAMBLE] * any("scramble(" in line for line in body),
            ]
        clock_variables = [f"now = {counterexample.calls[0].earliest}"] * is_virtual
        backends = [
            f"{store}Backend"
            for store in stores
            if self._get_implementation(store).capabilities.attribute
        ]
        lines += [
            f"let {', '.join([*stores, *backends, *clock_variables])}",
            f"const options = {_format_object(options)}",
            *self._format_setup(),
        ]
        if {*counterexample.case.remote} - {*PEER_HANDLES} and not counterexample.is_concurrent:
            lines.append("// Each store is in a process of its own, in another time zone")
        return lines


def _format_object(values: Mapping[str, str]) -> str:
    return "{ " + ", ".join(f"{name}: {value}" for name, value in values.items()) + " }"


def _translate_comprehensions(python: str) -> str:
    """Replace each `[item for _ in range(count)]`, nested ones included."""
    parts: list[str] = []
    open_indexes, position = [], 0
    for token in _BRACKET.finditer(python):
        parts += [python[position : token.start()], token[0]]
        position = token.end()
        if token[0] == "[":
            open_indexes.append(len(parts) - 1)
        elif token[0].endswith("]") and open_indexes:
            index = open_indexes.pop()
            if token[1]:
                parts[index], parts[-1] = f"Array.from({{ length: {token[1]} }}, () => (", "))"
    return "".join([*parts, python[position:]])


def _translate_noise(token: re.Match[str]) -> str:
    if token[1] is None:  # a string, which may hold anything
        return token[0]
    return f"(7n ** {NOISE_POWER}n).toString(16).slice({token[1]}, {token[2]})"


def _translate_token(token: re.Match[str]) -> str:
    is_f_string, text, repeat_count, colon = token.groups()
    if text is None:
        return _CONSTANTS[token[0]]
    text = _ESCAPE.sub(lambda m: rf"\u{{{m[1].lstrip('0')}}}" if m[1] else m[0], text)
    if is_f_string:
        text = f"`{text[1:-1].replace('{i}', '${i}')}`"
    if colon and text == "'__proto__'":  # as a plain key it would set the prototype
        text = f"[{text}]"
    elif colon and re.fullmatch(r"'[A-Za-z_]\w*'", text):
        text = text[1:-1]
    return text + (f".repeat({repeat_count})" if repeat_count else "") + (colon or "")
