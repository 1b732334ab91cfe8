"""Running the user's restart command, and keeping other work off the server meanwhile."""

import contextlib
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
lazy import fcntl

from pytest_sema.conformance.errors import UnusableError

_RESTART_TIMEOUT_S = 300


def restart_server(command: str) -> None:
    # A file, since a pipe would stay open for as long as the new server runs.
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.run(
                command,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_RESTART_TIMEOUT_S,
                start_new_session=True,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            raise UnusableError(
                f"the --sema-restart command did not exit within {_RESTART_TIMEOUT_S} s: "
                "make it start the server in the background."
            ) from None
        if status:
            output.seek(0)
            tail = "\n".join(output.read().decode(errors="replace").splitlines()[-5:])
            raise UnusableError(f"the --sema-restart command exited with status {status}.\n{tail}")


@contextlib.contextmanager
def lock_server(command: str | None, *, exclusive: bool) -> Iterator[None]:
    """A readers-writer lock among this user's processes that have the same restart `command`."""
    if not command or os.name != "posix":
        yield
        return
    digest = hashlib.sha256(os.fsencode(command)).hexdigest()[:16]
    prefix = Path(tempfile.gettempdir(), f"sema-restart-{os.getuid()}-{digest}")
    with open(f"{prefix}.lock", "ab") as lock:
        # A waiting writer holds the queue, so that new readers cannot starve it.
        with open(f"{prefix}.queue", "ab") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
