"""Masking passwords in what pytest prints and saves: ids, reports, warnings, logs and errors."""

import dataclasses
import json
import linecache
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from pytest_sema.conformance.support.redaction import (
    MASK,
    is_password_name,
    redact,
    redact_identifier,
    register_environment,
    register_secrets,
)

_PLUGIN_NAME = "sema-masking"
# A failure is masked when it is described, and the other fields identify things.
_UNMASKED_RESULT_FIELDS = {"failures", "label", "stores", "arcs", "inputs", "features"}


def install_masking(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_PLUGIN_NAME):
        config.pluginmanager.register(Masking(), _PLUGIN_NAME)
        config.add_cleanup(_mask_usage_error)


class Masking:
    """Runs in xdist workers too, since only a worker knows its fixtures' values."""

    def __init__(self) -> None:
        self._item_uses_store = False

    def pytest_plugin_registered(self, plugin: Any, plugin_name: str) -> None:
        if plugin_name == "logging-plugin" and plugin is not None:
            for handler in (plugin.log_cli_handler, plugin.log_file_handler):
                handler.setFormatter(_MaskingFormatter(handler.formatter or logging.Formatter()))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        yield
        # pytest_make_parametrize_id is not called for explicit ids, so the calls are rewritten.
        calls = metafunc._calls
        if _uses_store(metafunc.definition):
            for call in calls:
                register_secrets("", call.params)
        id_lists = [[_mask_id(part, call.params) for part in call._idlist] for call in calls]
        id_counts = Counter(map(tuple, id_lists))
        for index, (call, id_list) in enumerate(zip(calls, id_lists, strict=True)):
            if id_list != list(call._idlist):
                # The index, not a digest, from which a password could be guessed.
                suffix = [str(index)] if id_counts[tuple(id_list)] > 1 else []
                calls[index] = dataclasses.replace(call, _idlist=id_list + suffix)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item_uses_store = _uses_store(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        value = yield
        if self._item_uses_store:
            register_environment()  # a fixture's variables are unset again at its teardown
            if not fixturedef.func.__module__.startswith(("_pytest.", "pytest_sema.")):
                register_secrets(fixturedef.argname, value)
        return value

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        _mask_report(report)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> Generator[None]:
        _mask_report(report)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        warning = warning_message
        if (message := redact(str(warning.message))) != str(warning.message):
            warning.message = message
        warning.line = redact(warning.line or linecache.getline(warning.filename, warning.lineno))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_internalerror(self, excrepr: object) -> Generator[None, object, object]:
        _mask_strings(excrepr)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        _mask_usage_error()  # before a worker sends it to the controller
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        _mask_strings(getattr(terminal, "_keyboardinterrupt_memo", None))
        return (yield)


class _MaskingFormatter(logging.Formatter):
    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__()
        self._formatter = formatter

    def format(self, record: logging.LogRecord) -> str:
        return redact(self._formatter.format(record))


def _uses_store(item: pytest.Item) -> bool:
    fixture_names = getattr(item, "fixturenames", ())
    return bool(item.get_closest_marker("sema")) or any("sema_" in n for n in fixture_names)


def _mask_id(parameter_id: str, parameters: dict[str, object]) -> str:
    for name, value in parameters.items():
        if value and isinstance(value, str) and is_password_name(name):
            parameter_id = f"-{parameter_id}-".replace(f"-{value}-", f"-{MASK}-")[1:-1]
    return redact_identifier(parameter_id)


def _mask_usage_error() -> None:
    """pytest prints the propagating `UsageError` after its last hook has run."""
    if isinstance(error := sys.exception(), pytest.UsageError):
        error.args = tuple(redact_identifier(str(arg)) for arg in error.args)


def _mask_report(report: pytest.TestReport | pytest.CollectReport) -> None:
    fields = vars(report)
    for name in fields.keys() & {"longrepr", "sections", "wasxfail", "user_properties"}:
        fields[name] = _mask_strings(fields[name])
    if "sema" in fields:
        fields["sema"] = json.dumps(_mask_result(json.loads(fields["sema"])))


def _mask_result(value: Any, key: str = "") -> Any:
    if key in _UNMASKED_RESULT_FIELDS or not value:
        return value
    if isinstance(value, dict):
        return {name: _mask_result(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_mask_result(item) for item in value]
    return redact_identifier(value) if isinstance(value, str) else value


def _mask_strings(value: Any) -> Any:
    """Return `value` masked. pytest's traceback representations are changed in place."""
    if isinstance(value, str):
        return redact(value)
    if type(value) in (list, tuple):
        return type(value)(map(_mask_strings, value))
    if hasattr(value, "toterminal"):
        fields = getattr(value, "__dict__", {})
        for name in fields.keys() - {"style", "path", "filename"}:
            fields[name] = _mask_strings(fields[name])
    return value
