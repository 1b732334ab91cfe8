"""The pytest entry point. It is loaded in every run, so it imports the engine lazily."""

import pytest

from pytest_sema import fixtures, hookspecs, lazy_imports, options


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    pluginmanager.register(fixtures, "sema-fixtures")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("sema", "store conformance (pytest-sema)")
    group.addoption(
        "--sema",
        action="store_true",
        help="check the stores from the ini file, and what conftest.py's fixtures supply",
    )
    for name, metavar, ini_type, help_text in options.OPTIONS:
        parser.addini(f"sema_{name}", help_text, ini_type, "")
        if metavar is None:
            group.addoption(f"--sema-{name}", action="store_true", help=help_text)
        else:
            action = "append" if ini_type == "linelist" else "store"
            group.addoption(f"--sema-{name}", action=action, metavar=metavar, help=help_text)


def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not (topic := options.get_setting(config, "explain")):
        return None
    print(lazy_imports.explain_clauses(config, topic))
    return 0


def pytest_configure(config: pytest.Config) -> None:
    for marker, description in options.MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {description}")
    if options.are_checks_enabled(config):
        register = config.pluginmanager.register
        register(lazy_imports.Termination(config), "sema-termination")
        register(lazy_imports.Collection(config), "sema-collection")
        register(lazy_imports.InternalErrors(), "sema-internal-errors")
        if not hasattr(config, "workerinput"):
            register(lazy_imports.Controller(config), "sema-controller")
