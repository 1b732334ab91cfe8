"""A worker env that runs the write probe in a real shell, in a temporary directory.

Each port writes its own probe in bash, so a stub cannot answer it. The call blocks the event loop.
"""

import contextlib
import os
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs

from pytest_sema.reference.repair import ExecResult

WRITABLE, READ_ONLY = "writable", "read-only"
WRITABLE_WITH_ODD_NAME = f"{WRITABLE} 'é範'"
# Directories that accept no new file, and whose file `test` is writable.
OPEN_FILE, UNLISTABLE = "open-file", "unlistable"
# A read-only directory whose only entry is a symlink to OPEN_FILE.
SYMLINKED = "symlinked"

# The mode of each directory, and of its file `test`.
_MODES = {
    WRITABLE: (0o777, 0o666),
    WRITABLE_WITH_ODD_NAME: (0o777, 0o666),
    READ_ONLY: (0o555, 0o444),
    OPEN_FILE: (0o555, 0o666),
    UNLISTABLE: (0o111, 0o666),
}

_NOBODY_UID = 65534
_EXEC_FAILURE_CODES = (126, 127)


@attrs.define(eq=False)
class Shell:
    """Root can write anywhere, so under root a command runs as the user `nobody`.

    A command that names the writable directory stays root: `nobody` may be unable to reach it.
    """

    directory: Path
    out_of_process: bool = False
    _exec_failure_count: int = 0

    async def exec(self, command: str) -> ExecResult:
        drops_privileges = os.geteuid() == 0 and str(self.directory / WRITABLE) not in command
        user = _NOBODY_UID if drops_privileges else None
        self._exec_failure_count += 1
        process = subprocess.run(
            ["bash", "-c", command],
            cwd=self.directory,
            user=user,
            group=user,
            extra_groups=[] if drops_privileges else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        self._exec_failure_count -= process.returncode not in _EXEC_FAILURE_CODES
        return ExecResult(process.returncode, process.stdout, process.stderr)

    def is_probe_conclusive(self) -> bool:
        """Whether all commands ran as a user who can read but not chmod the read-only path."""
        if os.geteuid() != 0 or self._exec_failure_count:
            return False
        return all(
            status.st_uid != _NOBODY_UID
            and status.st_mode & stat.S_IXOTH
            and (status.st_mode & stat.S_ISVTX or not status.st_mode & stat.S_IWOTH)
            for status in map(Path.stat, self.directory.resolve().parents)
        )


@contextlib.contextmanager
def temporary_shell() -> Iterator[Shell]:
    """Its directory has a subdirectory for each of the paths above."""
    with tempfile.TemporaryDirectory(prefix="sema-oracle-") as root:
        for subdirectory, (mode, file_mode) in _MODES.items():
            directory = Path(root, subdirectory)
            directory.mkdir()
            (directory / "test").touch()
            (directory / "test").chmod(file_mode)
            directory.chmod(mode)
        Path(root, SYMLINKED).mkdir()
        Path(root, SYMLINKED, "cases").symlink_to(Path("..", OPEN_FILE))
        Path(root, SYMLINKED).chmod(0o555)
        Path(root).chmod(0o555)
        yield Shell(Path(root))
