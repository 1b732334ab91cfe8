"""A Redis server that a test may restart, and that also listens on TLS and on a Unix socket."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support import servers

RESTART_SCRIPT = str(Path(__file__).with_name("restart_server.py"))


@contextmanager
def run_dedicated_redis_server():
    """Yields a URL for each of "tcp", "tls" and "unix"."""
    program = servers._find_program("redis-server", package="redis-server")
    with servers._make_server_directory() as directory:
        certificate, key, unix_socket = (directory / name for name in ("crt", "key", "socket"))
        subprocess.run(
            [
                servers._find_program("openssl", package="openssl"),
                *("req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", "/CN=127.0.0.1"),
                *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
            ],
            check=True,
            capture_output=True,
            **servers._get_user_options(),
        )
        port, tls_port = servers._find_free_port(), servers._find_free_port()
        settings = {
            "bind": "127.0.0.1",
            "port": port,
            "unixsocket": unix_socket,
            "tls-port": tls_port,
            "tls-cert-file": certificate,
            "tls-key-file": key,
            "tls-auth-clients": "no",
            "appendonly": "yes",
            "appendfsync": "no",
            "enable-debug-command": "local",
        }
        arguments = [*(f"--{name}", str(value)) for name, value in settings.items()]
        with servers._run_server([program, *arguments], directory):
            yield {
                "tcp": f"redis://127.0.0.1:{port}/0",
                "tls": f"rediss://127.0.0.1:{tls_port}/0?ssl_ca_certs={certificate}",
                "unix": f"unix://{unix_socket}",
            }
