"""The options and markers, and reading settings from the command line or the ini file."""

from pathlib import Path
from typing import Any

import pytest

_NUMBER = str | int | float
_BOOLEAN = bool | str | int  # pytest would reject a quoted one
_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "1", "y", "t"), True),
    **dict.fromkeys(("false", "no", "off", "0", "n", "f", ""), False),
}
# Name, metavar, ini type, help. Each is an option and an ini key.
OPTIONS: list[tuple[str, str | None, Any, str]] = [
    ("store", "[KIND=]MODULE:NAME", "linelist", "a store to check; repeatable"),
    ("option", "[KIND.]NAME=VALUE", "linelist", "an argument for the factory; repeatable"),
    ("setup", "MODULE:NAME", "string", "a migration to run once for each path or namespace"),
    (
        "require",
        "NAMES",
        "linelist",
        "fail unless verified: claims, ttl, shared, faults, all or none",
    ),
    ("peer", "[KIND=]TARGET", "linelist", "another implementation to run on the same data"),
    ("disposable", None, _BOOLEAN, "allow checks that may delete data that the store already has"),
    ("restart", "COMMAND", "string", "a shell command that restarts the store's server"),
    ("trace", "PACKAGE", "linelist", "pause threads inside this installed package; repeatable"),
    ("profile", "NAME", "string", "quick, default or thorough"),
    ("seed", "N", _NUMBER, "the random seed; fresh by default, and fixed where CI is set"),
    ("xfail", "CLAUSE", "linelist", "a known deviation, which must still occur; repeatable"),
    (
        "concurrency",
        "N",
        _NUMBER,
        "how many cases a slow store runs at once (4 on a server, or 16)",
    ),
    ("timeout", "SECONDS", _NUMBER, "how long one call may take (20)"),
    ("fuzz", "DURATION", _NUMBER, "fuzz the stores for this long, such as 30s, 10m or 1h30m"),
    ("cov", None, _BOOLEAN, "list the lines and branches of the store that no check reached"),
    ("report", "FILE", "linelist", "write a .json, .md or .html report; repeatable"),
    ("replay", "FILE", "string", "run only the failure that is saved in this file"),
    ("explain", "CLAUSE", "string", "print a clause and its example; or a kind's clauses, or all"),
]
MARKERS = {
    "sema": "any check of a store by pytest-sema",
    "sema_examples": "a fixed scenario for one clause",
    "sema_sequence": "long random programs",
    "sema_volume": "many rows and large values",
    "sema_ttl": "both sides of each deadline",
    "sema_race": "overlapping calls",
    "sema_process": "contenders in separate processes",
    "sema_crash": "a process killed inside a call",
    "sema_fault": "one I/O call of the store fails",
    "sema_interop": "the store and its peer on the same data",
    "sema_runtime": "the named machines",
    "sema_kind": "limits a test of your own to stores of the given kinds",
}
# With any of these options, a run that checks no store must fail.
_ENABLING = (
    "sema",
    "sema_store",
    "sema_peer",
    "sema_require",
    "sema_fuzz",
    "sema_cov",
    "sema_report",
)


def _strip_comment(value: object) -> str:
    return str(value).partition(" # ")[0].strip()


def _parse_boolean(name: str, text: str) -> bool:
    word = strip_quotes(text).strip().lower()
    if word not in _BOOLEAN_WORDS:
        raise pytest.UsageError(
            f"pytest-sema: sema_{name} is {strip_quotes(text)!r}: give true or false."
        )
    return _BOOLEAN_WORDS[word]


def read_ini(config: pytest.Config, name: str) -> Any:
    try:
        value = config.getini(f"sema_{name}")
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"sema_{name}: {error}") from None
    if isinstance(value, bool) or name == "option":  # a password may hold anything
        return value
    if any(option[0] == name and option[2] is _BOOLEAN for option in OPTIONS):
        return _parse_boolean(name, _strip_comment(value))
    return list(map(_strip_comment, value)) if isinstance(value, list) else _strip_comment(value)


def get_setting(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"sema_{name}") or read_ini(config, name)


def get_base_directory(config: pytest.Config, name: str) -> Path:
    """Return the directory that relative paths in the setting `name` start from."""
    return config.invocation_params.dir if config.getoption(f"sema_{name}") else config.rootpath


def are_checks_enabled(config: pytest.Config) -> bool:
    if get_setting(config, "replay") or any(map(config.getoption, _ENABLING)):
        return True
    is_selected = list_check_ids(config) or _is_full_run(config)
    return bool(is_selected and list_configured_stores(config))


def _is_full_run(config: pytest.Config) -> bool:
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        return True
    roots = {(config.rootpath / path).resolve() for path in (".", *config.getini("testpaths"))}
    return any((config.invocation_params.dir / arg).resolve() in roots for arg in config.args)


def list_check_ids(config: pytest.Config) -> list[str]:
    """Return the arguments that are node ids with a store's label in place of a file."""

    def is_label(text: str) -> bool:
        matches = ":" in text or text.endswith("sema_store_factory") or text == "runtime on ports"
        return matches and not (config.invocation_params.dir / text).exists()

    return [arg for arg in config.args if "::" in arg and is_label(arg.partition("::")[0])]


def list_configured_stores(config: pytest.Config) -> list[Any]:
    """Return the stores from the ini file and from hooks, not those on the command line."""
    hook_results = config.hook.pytest_sema_stores(config=config)
    return [*read_ini(config, "store"), *(*stores for stores in hook_results)]


def strip_quotes(text: str) -> str:
    """Remove shell-style quotes, which ini parsing keeps."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
