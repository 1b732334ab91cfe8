"""Renders each kind's interface, for its spec page and as TypeScript declarations.

The methods, their parameters and their error codes are the contract's commands. The types are
those of the reference's protocols, which must agree with the commands.
"""

import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from pytest_sema.conformance.config.naming import to_camel_case, to_options_object
from pytest_sema.conformance.contract import Command, Contract
from pytest_sema.conformance.contracts import BUILT_IN
from pytest_sema.reference import agents, checkpoints, journal, runs, tool_results

# The first protocol of a kind has its required methods, and the others have the optional ones.
PROTOCOLS = {
    "journal": (
        journal.WorkflowJournalStore,
        journal.LocatingJournalStore,
        journal.ClaimingJournalStore,
    ),
    "runs": (runs.WorkflowRunStore,),
    "checkpoints": (checkpoints.CheckpointStore,),
    "agents": (agents.BackgroundAgentStore,),
    "tool_results": (tool_results.ToolResultStore,),
}
_SCALAR_NAMES = {
    str: "string",
    int: "number",
    bool: "boolean",
    Any: "unknown",
    types.NoneType: "null",
}
_DECLARATIONS_PREAMBLE = """\
export type MaybePromise<T> = T | PromiseLike<T>;

/** The one argument of a store's class or factory. `Options` types the `--sema-option` values. */
export type StoreOptions<Options = unknown> = Options & {
  /** A directory for this store's data, empty at first. */
  path: string;
  /** A fresh `sema_[a-z0-9_]{1,26}`, for a schema, table or key prefix. */
  namespace: string;
  /** Epoch milliseconds, under the kit's control. */
  clock: () => number;
  /** The lifetime that the store must give a resume claim. */
  claimTtlMs: number;
  /** The size of compact JSON, in UTF-8 bytes, above which a journal must skip a result. */
  maxResultBytes: number;
};

/** The optional members of every store. */
export interface Store {
  /** Releases this handle, and deletes no data. */
  close?(): MaybePromise<void>;
  /** Deletes the data of this `path` or `namespace`. */
  destroy?(): MaybePromise<void>;
  readonly claimTtlMs?: number;
  readonly claimTtlSlackMs?: number;
  readonly maxResultBytes?: number;
  readonly threadSafe?: boolean;
  readonly shared?: boolean | "process";
}"""


class Method(NamedTuple):
    """The name of an optional keyword ends in "?"."""

    command: Command
    positional: dict[str, Any]
    keywords: dict[str, Any]
    result: Any
    summary: str


def list_methods(contract: Contract) -> list[Method]:
    functions = {
        name: function
        for protocol in PROTOCOLS[contract.kind]
        for name, function in vars(protocol).items()
        if not name.startswith("_")
    }
    return [_describe_method(contract.commands[name], f) for name, f in functions.items()]


def _describe_method(command: Command, function: Callable[..., object]) -> Method:
    hints = typing.get_type_hints(function)
    [result] = typing.get_args(hints.pop("return"))
    if hints.keys() != {name.rstrip("?") for name in command.shape}:
        raise ValueError(f"{function.__qualname__} must have the parameters {list(command.shape)}")
    positional = {name: hints[name] for name in command.positional}
    keywords = {name: _remove_none(hints[name.rstrip("?")]) for name in command.keywords}
    return Method(command, positional, keywords, result or types.NoneType, function.__doc__ or "")


def _remove_none(hint: Any) -> Any:
    if not isinstance(hint, types.UnionType):
        return hint
    [member] = set(typing.get_args(hint)) - {types.NoneType}
    return member


def get_fields(record: type) -> dict[str, Any]:
    """The types of a `TypedDict`'s fields. The name of an optional one ends in "?"."""
    return {
        name + "?" * (name in record.__optional_keys__): _remove_none(hint)
        for name, hint in typing.get_type_hints(record).items()
    }


def _iter_named_types(hint: Any) -> Iterator[Any]:
    if typing.is_typeddict(hint):
        yield hint
        yield from (*_iter_named_types(field) for field in get_fields(hint).values())
    elif isinstance(hint, typing.TypeAliasType):
        yield hint
    else:
        yield from (*_iter_named_types(argument) for argument in typing.get_args(hint))


def list_named_types(contract: Contract) -> list[Any]:
    """The records and aliases that the methods use, at any depth."""
    hints = [
        *(*m.positional.values(), *m.keywords.values(), m.result) for m in list_methods(contract)
    ]
    return list(dict.fromkeys([*_iter_named_types(hint) for hint in hints]))


def _format_python_type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, types.UnionType):
        return " | ".join(map(_format_python_type, arguments))
    if origin is Literal:
        return " | ".join(map(json.dumps, arguments))
    if origin is list:
        return f"list[{_format_python_type(arguments[0])}]"
    return "None" if hint is types.NoneType else hint.__name__


def _format_typescript_type(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, types.UnionType):  # always with None, for which either value is accepted
        return " | ".join([*map(_format_typescript_type, arguments), "undefined"])
    if origin is list:
        return f"{_format_typescript_type(arguments[0])}[]"
    if origin is dict:
        return f"Record<string, {_format_typescript_type(arguments[1])}>"
    return _SCALAR_NAMES.get(hint) or _format_python_type(hint)


def _format_python_signature(method: Method) -> str:
    parameters = [f"{name}: {_format_python_type(h)}" for name, h in method.positional.items()]
    parameters += ["*"] * bool(method.keywords)
    parameters += [
        f"{name.rstrip('?')}: {_format_python_type(hint)}{' | None = None' * name.endswith('?')}"
        for name, hint in method.keywords.items()
    ]
    result, suffix = _format_python_type(method.result), "  # optional" * method.command.optional
    return f"def {method.command.name}({', '.join(parameters)}) -> {result}{suffix}"


def render_signatures(contract: Contract) -> str:
    lines = [
        _format_python_signature(method) + (method.summary and f'\n    """{method.summary}"""')
        for method in list_methods(contract)
    ]
    return "\n".join(["```python", *lines, "```"])


def _format_field_groups(record: type, *, optional: bool) -> str:
    names_by_type: dict[str, list[str]] = {}
    for name, hint in get_fields(record).items():
        if name.endswith("?") == optional:
            value = hint.__value__ if isinstance(hint, typing.TypeAliasType) else hint
            names_by_type.setdefault(_format_python_type(value), []).append(f"`{name.rstrip('?')}`")
    return "<br>".join(f"{', '.join(names)}: {hint}" for hint, names in names_by_type.items())


def list_record_rows(contract: Contract) -> list[tuple[str, str, str]]:
    """Each record's name, required fields and optional fields."""
    return [
        (
            f"`{record.__name__}`",
            _format_field_groups(record, optional=False),
            _format_field_groups(record, optional=True),
        )
        for record in filter(typing.is_typeddict, list_named_types(contract))
    ]


def _get_description(record: type) -> str:
    return " ".join(inspect.cleandoc(record.__doc__ or "").split())


def list_record_descriptions(contract: Contract) -> list[str]:
    records = filter(typing.is_typeddict, list_named_types(contract))
    return [f"`{r.__name__}`: {text}" for r in records if (text := _get_description(r))]


def describe_errors(contract: Contract) -> str:
    sentences = [
        f'`{name}` of a key that exists raises an exception whose `code` is `"{c.error_code}"`.'
        for name, c in contract.commands.items()
        if c.error_code
    ]
    subject = "Any other" if sentences else "Any"
    return " ".join(
        ["**Errors.**", *sentences, f"{subject} exception on a healthy backend is a violation."]
    )


def _format_member(name: str, hint: Any) -> str:
    accepts_undefined = name.endswith("?") and hint is not Any
    return f"{name}: {_format_typescript_type(hint)}{' | undefined' * accepts_undefined}"


def _declare_type(hint: Any) -> str:
    if isinstance(hint, typing.TypeAliasType):
        return f"export type {hint.__name__} = {_format_typescript_type(hint.__value__)};"
    comment = [f"/** {text} */"] if (text := _get_description(hint)) else []
    members = [f"  {_format_member(name, field)};" for name, field in get_fields(hint).items()]
    return "\n".join([*comment, f"export interface {hint.__name__} {{", *members, "}"])


def _declare_method(method: Method) -> Iterator[str]:
    parameters = [_format_member(to_camel_case(n), hint) for n, hint in method.positional.items()]
    if method.keywords:
        options = to_options_object({name.rstrip("?"): name for name in method.keywords})
        members = [
            _format_member(key + "?" * name.endswith("?"), method.keywords[name])
            for key, name in options.items()
        ]
        is_optional = all(name.endswith("?") for name in method.keywords)
        parameters.append(f"options{'?' * is_optional}: {{ {'; '.join(members)} }}")
        summary = method.summary
        for key, name in options.items():
            summary = summary.replace(f"`{name.rstrip('?')}`", f"`{key}`")
        method = method._replace(summary=summary)
    result = "void" if method.result is types.NoneType else _format_typescript_type(method.result)
    name = to_camel_case(method.command.name) + "?" * method.command.optional
    if method.summary:
        yield f"  /** {method.summary} */"
    yield f"  {name}({', '.join(parameters)}): MaybePromise<{result}>;"


def render_declarations(command: str) -> str:
    """`command` is the one that regenerates the file."""
    blocks = [
        f"// The store interfaces that pytest-sema checks. Generated by `{command}`.\n"
        "// A record may have undeclared fields, which a store must keep.",
        _DECLARATIONS_PREAMBLE,
    ]
    for contract in BUILT_IN:
        heading = f"export interface {PROTOCOLS[contract.kind][0].__name__} extends Store {{"
        members = [*_declare_method(method) for method in list_methods(contract)]
        blocks += [
            "\n".join([heading, *members, "}"]),
            *map(_declare_type, list_named_types(contract)),
        ]
    return "\n\n".join(blocks) + "\n"
