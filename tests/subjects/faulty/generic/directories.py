"""Faulty storage layers that the file-backed journal and run stores share."""

import threading

from tests.subjects.baseline.common import JsonDirectory


class InPlaceDirectory(JsonDirectory):
    def write(self, file, text):
        with file.open("w") as stream:
            stream.write(text)


class WriteTextDirectory(JsonDirectory):
    def write(self, file, text):
        file.write_text(text)


class FixedTemporaryPathDirectory(JsonDirectory):
    def make_temporary_path(self):
        return self.directory / "write.tmp"


class CheckThenCreateDirectory(JsonDirectory):
    def __init__(self, directory):
        self.directory = directory
        if not directory.exists():
            directory.mkdir()


PROCESS_LOCK = threading.Lock()


class HashNamedDirectory(JsonDirectory):
    def get_path(self, key):
        return self.directory / f"{hash(key)}.json"


class UnlinkThenRenameDirectory(JsonDirectory):
    def write(self, file, text):
        temporary_path = self.make_temporary_path()
        temporary_path.write_text(text)
        file.unlink(missing_ok=True)
        temporary_path.rename(file)


class ExclusiveTemporaryPathDirectory(FixedTemporaryPathDirectory):
    def write(self, file, text):
        self.make_temporary_path().touch(exist_ok=False)
        super().write(file, text)
