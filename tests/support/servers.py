"""Real PostgreSQL and Redis servers on loopback, from the system's packages.

`run_postgres_server()` and `run_redis_server()` are context managers that yield an address;
`postgres_dsn` and `redis_url` are the same as session fixtures.
"""

import inspect
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

START_TIMEOUT_S = 30

# The script's stdin closes when this process closes it or exits. It then stops the server and
# removes the directory. TERM stops a server that has no handlers yet; INT, one that has clients.
SUPERVISOR_SCRIPT = """
directory=$1; shift
"$@" </dev/null &
read -r _
kill -TERM $!; kill -INT $!; wait
rm -rf "$directory"
"""


class ServerMissingError(Exception):
    pass


@contextmanager
def run_postgres_server():
    # Debian keeps the server's programs off PATH.
    bin_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb = _find_program(
        "initdb", package="postgresql", extra_directories=bin_directories
    ).resolve()
    with _make_server_directory() as directory:
        data, port = directory / "data", _find_free_port()
        result = subprocess.run(
            [initdb, "--no-sync", "--auth=trust", "--locale=C", "-E", "UTF8", "-U", "sema", data],
            capture_output=True,
            text=True,
            cwd=directory,
            **_get_user_options(),
        )
        if result.returncode:
            raise RuntimeError(f"initdb failed:\n{result.stderr}")
        settings = [
            f"--port={port}",
            "--listen_addresses=127.0.0.1",
            "--unix_socket_directories=",
            "--fsync=off",
            "--synchronous_commit=off",
            "--full_page_writes=off",
        ]
        with _run_server([initdb.with_name("postgres"), "-D", data, *settings], directory):
            yield f"postgresql://sema@127.0.0.1:{port}/postgres?sslmode=disable"


@contextmanager
def run_redis_server():
    program = _find_program("redis-server", package="redis-server")
    with _make_server_directory() as directory:
        port = _find_free_port()
        with _run_server(
            [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""], directory
        ):
            yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture(scope="session")
def postgres_dsn():
    yield from require_server(run_postgres_server)


@pytest.fixture(scope="session")
def redis_url():
    yield from require_server(run_redis_server)


def get_server_options(factory, get_fixture):
    """The backend options for `factory`: PostgreSQL for a `dsn` parameter, Redis for `url`.

    A store with a `sync` parameter does not sync to disk, like the servers.
    """
    parameters = inspect.signature(factory).parameters
    fixtures = {"dsn": "postgres_dsn", "url": "redis_url"}
    options = {name: get_fixture(fixtures[name]) for name in fixtures if name in parameters}
    return options | ({"sync": "off"} if "sync" in parameters else {})


def require_server(server):
    try:
        with server() as address:
            yield address
    except ServerMissingError as error:
        if os.environ.get("CI"):
            pytest.fail(str(error), pytrace=False)
        pytest.skip(str(error))


def _find_program(program, package, extra_directories=()):
    path = shutil.which(
        program, path=os.pathsep.join([*os.get_exec_path(), *map(str, extra_directories)])
    )
    if path is None:
        raise ServerMissingError(f"{program} was not found: install the system package {package}")
    return Path(path)


def _get_user_options():
    """Arguments for `subprocess`, since PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextmanager
def _make_server_directory():
    with tempfile.TemporaryDirectory(prefix="sema-server-") as directory:
        owner = _get_user_options()
        os.chown(directory, owner.get("user", -1), owner.get("group", -1))
        yield Path(directory)


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _run_server(command, directory):
    log = directory / "server.log"
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["sh", "-c", SUPERVISOR_SCRIPT, "supervisor", directory, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=directory,
            env={**os.environ, "LC_ALL": "C"},
            start_new_session=True,
            **_get_user_options(),
        ),
    ):
        # The log, unlike an open port, proves that this server started.
        deadline = time.monotonic() + START_TIMEOUT_S
        while "ready to accept connections" not in log.read_text(errors="replace").lower():
            if time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield
