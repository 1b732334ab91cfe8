import functools
from types import SimpleNamespace
from urllib.parse import urlsplit

import attrs
import pytest

from pytest_sema.conformance.support import redaction
from pytest_sema.conformance.support.redaction import redact, redact_target, register_secrets

PASSWORD = "Zq7vX2mk9"
DSN = f"pg://me:{PASSWORD}@127.0.0.1/db"


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(redaction, "_registered_secrets", set())


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://me:{}@127.0.0.1:5432/db",
        "redis://:{}@127.0.0.1",
        "pg://me@tenant:{}@127.0.0.1",
        "pg://me:{} ... /db",
        "host=127.0.0.1 password={} user=me",
        "Server=x;Pwd={};Uid=me",
        "connect(password='{}', user='me')",
        "connect(password={})",
        'def open_store(password: str = "{}"):',
        '{{"password": "{}", "user": "me"}}',
        '{{\\"password\\": \\"{}\\"}}',
        "password   = '{}'",
        "./store --password {} --verbose",
        "https://127.0.0.1/x?token={}&y=1",
    ],
)
def test_an_unregistered_password_is_masked_by_syntax(template):
    masked = template.format("***")
    assert redact(template.format(PASSWORD)) == masked
    assert redact(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "http://127.0.0.1:8080/users/@me",
        "password authentication failed for user",
        "{'token': 'a', 'callKey': '0:a'}",
        "password=os.environ['PASSWORD']",
        '--sema-option=password="$PASSWORD"',
        "PWD=/srv/project",
    ],
)
def test_text_without_a_password_is_unchanged(text):
    assert redact(text) == text


@attrs.frozen
class SlottedSettings:
    db_password: str


def open_store(password, user="me"):
    raise NotImplementedError


def make_closure(dsn):
    return lambda: dsn


@pytest.mark.parametrize(
    "make_value",
    [
        lambda value: {"database": [{"password": value}]},
        lambda value: SimpleNamespace(url=f"pg://me:{value}@127.0.0.1"),
        lambda value: urlsplit(f"pg://me:{value}@127.0.0.1"),
        lambda value: f"me:{value}@tcp(127.0.0.1)/db",
        lambda value: ["./store", "--password", value],
        lambda value: functools.partial(open_store, value),
        lambda value: functools.partial(open_store, password=value),
        lambda value: lambda password=value: None,
        lambda value: make_closure(f"pg://me:{value}@127.0.0.1"),
        SlottedSettings,
    ],
)
def test_a_nested_password_is_registered(make_value):
    password = PASSWORD[::-1]  # not a constant of this module
    assert redact(f"rejected {password} for me") != "rejected *** for me"
    register_secrets("argument", make_value(password))
    assert redact(f"rejected {password} for me") == "rejected *** for me"


def test_an_object_that_raises_or_is_cyclic_is_tolerated():
    class Settings:
        password = property(lambda self: 1 / 0)

    settings = Settings()
    settings.parent, settings.dsn = settings, DSN
    register_secrets("settings", settings)
    assert redact(PASSWORD) == "***"


def test_only_environment_values_with_a_secret_name_or_syntax_are_masked(monkeypatch):
    variables = {"PGPASSWORD": "Aa11bb22", "STORE": DSN, "REGION": "eu-west-1", "KEYMAP": "de-ch1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redact(f"Aa11bb22 {PASSWORD} eu-west-1 de-ch1") == "*** *** eu-west-1 de-ch1"


def test_a_default_password_is_masked_only_where_it_is_a_password():
    register_secrets("dsn", "postgres://postgres:postgres@127.0.0.1/postgres")
    text = 'postgres_store: user "postgres" at postgres://postgres:{0}@host, password {0}'
    assert redact(text.format("postgres")) == text.format("***")


def test_a_word_is_masked_except_inside_an_identifier():
    register_secrets("password", "walrus")
    text = "walrus_store in /srv/walrus/walrus.py rejected {}."
    assert redact(text.format("walrus")) == text.format("***")
    assert redact_target("walrus:Store") == "walrus:Store"


def test_a_truncated_password_is_masked():
    register_secrets("password", PASSWORD)
    assert redact(f"'a {PASSWORD[:6]}...{PASSWORD[3:]} b'") == "'a ***...*** b'"


@pytest.mark.parametrize(
    "unit", ["://", "://a:", ":@", "password='", "password = ", "--", "...", "pwd={", "Zq7... "]
)
def test_a_large_repetitive_payload_is_masked(unit):
    """Quadratic matching would take minutes on 1 MiB."""
    register_secrets("password", PASSWORD)
    assert redact(f"://a:{unit * (2**20 // len(unit))}\n{PASSWORD}").endswith("\n***")
