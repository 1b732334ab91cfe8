"""Writing and finding the kit's own files."""

import glob
import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """An interrupted write leaves at most a temporary dotfile, which `find_files` ignores."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}.tmp")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def find_files(directory: Path, pattern: str) -> list[Path]:
    """Regular files only. Dotfiles, such as editors' locks and macOS metadata, never match."""
    paths = (directory / name for name in sorted(glob.glob(pattern, root_dir=directory)))
    return [path for path in paths if path.is_file()]
