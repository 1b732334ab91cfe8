"""Syncing to disk, so that an acknowledged write survives power loss."""

import os
from pathlib import Path

import attrs


@attrs.frozen
class Disk:
    """Errors propagate. A failed `fsync` is not retried: the kernel may have dropped the data."""

    # Also accepts "on" and "off", since `--sema-option` passes strings.
    sync: bool = attrs.field(converter=attrs.converters.to_bool)

    def write_file(self, path: Path, content: bytes) -> None:
        # A buffered file continues after a short write, which `os.write` only reports.
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            if self.sync:
                os.fsync(file.fileno())

    def create_directory(self, path: Path) -> None:
        missing = [directory for directory in (path, *path.parents) if not directory.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for directory in missing:
            self.sync_directory(directory.parent)

    def sync_directory(self, path: Path) -> None:
        """Make the creations, renames and deletions in `path` durable."""
        if self.sync and os.name == "posix":
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
