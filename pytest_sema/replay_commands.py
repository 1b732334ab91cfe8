"""The command that replays a failure, with no secret in it."""

import shlex
from pathlib import Path

import pytest

from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.failures.languages import get_environment_name
from pytest_sema.conformance.support.redaction import MASK, may_be_secret, redact, redact_target
from pytest_sema.items import ItemResult
from pytest_sema.sources import get_configured_sources, get_label


def _quote_label(label: str) -> str:
    """Quote `label` for a shell, with a variable for each masked password."""
    first, *rest = (part and shlex.quote(part) for part in label.split(MASK))
    return first + "".join(
        f'"$PASSWORD{number if len(rest) > 1 else ""}"{part}' for number, part in enumerate(rest, 1)
    )


def format_replay_command(config: pytest.Config, result: ItemResult, file: Path) -> str:
    arguments = ["pytest"]
    if result.uses_factory_fixture or not config.getoption("sema_store"):
        arguments.append("--sema")
    sources = [source for source in get_configured_sources(config) if source.label in result.stores]
    if config.getoption("sema_store"):
        arguments += [
            f"--sema-store={_quote_label(get_label(s.target))}" for s in sources if s.target
        ]
    if setup := config.getoption("sema_setup"):
        arguments.append(f"--sema-setup={_quote_label(redact_target(setup))}")
    if config.getoption("sema_peer"):
        peers = get_plugin_config(config).peers
        arguments += [f"--sema-peer={_quote_label(get_label(peer))}" for peer in peers]
    parameters = {name for source in sources for name in source.parameters}
    for option in get_plugin_config(config).options:
        if option.is_from_command_line and (
            option.name in parameters or result.uses_factory_fixture
        ):
            is_secret = may_be_secret(option.name, option.value)
            value = (
                f'"${get_environment_name(option.name)}"'
                if is_secret
                else shlex.quote(option.value)
            )
            arguments.append(f"--sema-option={option.key}={value}")
    if config.getoption("sema_disposable"):
        arguments.append("--sema-disposable")
    if timeout := config.getoption("sema_timeout"):
        arguments.append(f"--sema-timeout={shlex.quote(timeout)}")
    if restart := config.getoption("sema_restart"):
        arguments.append(f"--sema-restart={shlex.quote(redact(restart))}")
    arguments += [
        f"--sema-trace={shlex.quote(package)}" for package in config.getoption("sema_trace") or ()
    ]
    directory = config.invocation_params.dir
    path = file.relative_to(directory) if file.is_relative_to(directory) else file
    return " ".join([*arguments, f"--sema-replay={shlex.quote(str(path))}"])
