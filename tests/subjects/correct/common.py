"""Helpers of the independently written checkpoint, agent and tool-result stores."""

import hashlib
import json
import os
import uuid
from contextlib import suppress


class ConflictError(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


def hash_names(*names):
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def write_temporary_file(directory, value):
    temporary_path = directory / f"{uuid.uuid4().hex}.tmp"
    temporary_path.write_text(json.dumps(value))
    return temporary_path


def create_exclusively(file, value):
    """Creates `file` atomically with `os.link`. Returns False if it exists."""
    temporary_path = write_temporary_file(file.parent, value)
    try:
        os.link(temporary_path, file)
    except FileExistsError:
        return False
    finally:
        temporary_path.unlink()
    return True


def read_json(file):
    with suppress(FileNotFoundError):
        return json.loads(file.read_text())
