"""The `.sema` directory: saving replay files and fuzzing inputs, and sending them to workers."""

import base64
import contextlib
import functools
import json
import os
import tempfile
from pathlib import Path

import pytest

from pytest_sema.config import as_usage_error, get_plugin_config
from pytest_sema.conformance.catalog import list_clauses
from pytest_sema.conformance.errors import UnusableError
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.failures.replay_files import (
    Replay,
    parse_replay,
    read_replay,
    save_replay,
)
from pytest_sema.conformance.fuzzing.corpus import Corpus, Input
from pytest_sema.conformance.support.files import find_files
from pytest_sema.items import PROGRESS_PHASE, ItemResult
from pytest_sema.replay_commands import format_replay_command

ARTIFACTS_KEY = "sema_artifacts"
ARTIFACT_DIRECTORY = Path(".sema")
_MAX_INPUT_BYTES = 2**20
_UNPACKED = pytest.StashKey[dict[str, dict[str, str]]]()

# Keyed by store label, clause id and cause.
type ReplayCommands = dict[tuple[str, str, str], str]


class ArtifactWriter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.replay_commands: ReplayCommands = {}

    @functools.cached_property
    def _directory(self) -> Path:
        directory = self._config.rootpath / ARTIFACT_DIRECTORY
        existing = directory if os.path.lexists(directory) else directory.parent
        if existing.is_dir() and os.access(existing, os.W_OK):
            return directory
        return Path(tempfile.mkdtemp(prefix="sema-replay-"))

    def _get_corpus(self, report: pytest.TestReport) -> Corpus:
        return Corpus(self._directory, report.nodeid.rpartition("::")[0])

    def save_inputs(self, report: pytest.TestReport, result: ItemResult) -> None:
        if result.inputs:
            with contextlib.suppress(OSError):  # the corpus only speeds up later fuzzing
                self._get_corpus(report).add(result.inputs)

    def save_failure(self, report: pytest.TestReport, result: ItemResult, failure: Failure) -> str:
        """Write the replay file, and return the command that runs it."""
        try:
            is_fuzzing = report.when == PROGRESS_PHASE
            directory = self._get_corpus(report).failures if is_fuzzing else self._directory
            path = save_replay(failure, " + ".join(result.stores), directory)
            command = format_replay_command(self._config, result, path)
        except OSError as error:
            command = f"# the replay file could not be saved: {error.strerror}"
        self.replay_commands[result.label, failure.clause, failure.cause] = command
        return command


def pack_artifacts(config: pytest.Config) -> str:
    """Serialize the fuzzing artifacts for a worker, which may be on another machine."""
    root, files, errors = config.rootpath / ARTIFACT_DIRECTORY, {}, {}
    for path in find_files(root, "fuzz/*/failures/*.json"):
        # A corrupt file stops only the runs of the store that it belongs to.
        try:
            content = read_replay(path)
            _parse_failure(config, content, path.relative_to(root))
            files[path] = content
        except UnusableError as error:
            errors[path.parent.relative_to(root).as_posix()] = str(error)
    if get_plugin_config(config).fuzz_seconds:
        for path in find_files(root, "fuzz/*/*/*.input"):
            # Inputs only guide the fuzzer, so an unreadable or oversized one is skipped.
            with contextlib.suppress(OSError):
                if path.stat().st_size <= _MAX_INPUT_BYTES:
                    files[path] = path.read_bytes()
    encoded = {
        path.relative_to(root).as_posix(): base64.b64encode(content).decode()
        for path, content in files.items()
    }
    return json.dumps({"files": encoded, "errors": errors})


def load_saved_inputs(config: pytest.Config, label: str) -> list[Input]:
    files = _unpack_directory(config, Corpus(Path(), label).inputs)
    return [(path.name.partition(".")[0], content) for path, content in files.items()]


def load_saved_failures(config: pytest.Config, label: str) -> dict[str, Replay]:
    with as_usage_error():
        files = _unpack_directory(config, Corpus(Path(), label).failures)
        return {f"saved-{path.stem}": _parse_failure(config, files[path], path) for path in files}


def _unpack_directory(config: pytest.Config, directory: Path) -> dict[Path, bytes]:
    if _UNPACKED not in config.stash:
        packed = getattr(config, "workerinput", {}).get(ARTIFACTS_KEY) or pack_artifacts(config)
        config.stash[_UNPACKED] = json.loads(packed)
    if message := config.stash[_UNPACKED]["errors"].get(directory.as_posix()):
        raise UnusableError(message)
    return {
        Path(name): base64.b64decode(content)
        for name, content in config.stash[_UNPACKED]["files"].items()
        if Path(name).parent == directory
    }


def _parse_failure(config: pytest.Config, content: bytes, path: Path) -> Replay:
    contracts = get_plugin_config(config).contracts
    name = (ARTIFACT_DIRECTORY / path).as_posix()
    return parse_replay(content, name, contracts, list_clauses(contracts))
