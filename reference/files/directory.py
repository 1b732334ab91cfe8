"""A directory of JSON files that is thread-safe, process-safe and crash-safe.

Each write goes to a temporary file that is synced and then renamed, so a reader sees either the old
or the new content, even after a crash. Only `FileNotFoundError` means absence: any other error
propagates, and a file with unexpected content raises `DamagedDataError`.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import UnionType
from typing import Any

from pytest_sema.reference.disk import Disk
from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.errors import DamagedDataError, UnknownFormatError
from pytest_sema.reference.files.locking import lock_directory

FORMAT = 1

# A hash or an ordinal. Other programs leave files too, such as `._0.json`.
_RECORD_FILE_NAME = re.compile(r"[0-9a-f]{64}\.json|[0-9]+\.json")

type FieldTypes = Mapping[str, type | UnionType]


def hash_ids(*ids: str) -> str:
    """Return a file name unique to `ids`, for any characters, even on a case-insensitive disk."""
    return hashlib.sha256(compact_json(ids).encode()).hexdigest()


def validate_record(record: object, field_types: FieldTypes) -> None:
    if not isinstance(record, dict):
        raise ValueError(f"expected a JSON object, not {record!r:.40}")
    for field, field_type in field_types.items():
        if not isinstance(record.get(field), field_type):
            raise ValueError(f"field {field!r} is missing or has the wrong type")


class JsonDirectory:
    """Every method but `read` and `read_bytes` requires the lock."""

    def __init__(self, root: Path, disk: Disk) -> None:
        self.root = root.absolute()
        self._disk = disk
        disk.create_directory(self.root)
        with self.locked():
            version = self.read_bytes("format.json")
            if version is None:
                self.write("format.json", FORMAT)
            elif not version.strip().isdigit():
                raise DamagedDataError.at(self.root / "format.json", "expected a version number")
            elif int(version) != FORMAT:
                raise UnknownFormatError.at(self.root, found=int(version), supported=FORMAT)

    def locked(self) -> AbstractContextManager[None]:
        return lock_directory(self.root)

    def read_bytes(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None

    def read(self, name: str, field_types: FieldTypes) -> Any:
        """Return the file's record, or None if the file does not exist."""
        if (content := self.read_bytes(name)) is None:
            return None
        try:
            record = json.loads(content)
            validate_record(record, field_types)
        except ValueError as error:
            raise DamagedDataError.at(self.root / name, error) from error
        return record

    def list_files(self, subdirectory: str) -> list[str]:
        try:
            # Not `glob`, which returns no files when it cannot open the directory.
            names = [path.name for path in (self.root / subdirectory).iterdir()]
        except FileNotFoundError:
            return []
        return sorted(filter(_RECORD_FILE_NAME.fullmatch, names))

    def write(self, name: str, value: object) -> None:
        # Writers share one temporary file, so crashes and failed writes leave at most one.
        temporary_path, target = self.root / "write.tmp", self.root / name
        self._disk.write_file(temporary_path, compact_json(value).encode())
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(target)
        self._sync_parents([name])

    def create_empty(self, names: Collection[str]) -> None:
        for path in map(self.root.joinpath, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        self._sync_parents(names)

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            (self.root / name).unlink()
        self._sync_parents(names)

    def _sync_parents(self, names: Collection[str]) -> None:
        # Every level: a call that failed may have created a directory without syncing its parent.
        for parent in sorted({parent for name in names for parent in Path(name).parents}):
            self._disk.sync_directory(self.root / parent)
