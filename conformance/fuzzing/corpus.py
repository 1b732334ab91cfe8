"""One store's fuzzing inputs and failures on disk, kept from run to run."""

import hashlib
import re
from pathlib import Path

from pytest_sema.conformance.support.files import find_files, write_atomically

MAX_INPUTS = 500
_FORMAT_DIRECTORY = "corpus-1"

type Input = tuple[str, bytes]  # the name of its fuzz target, and its bytes


class Corpus:
    """An input is a file of raw bytes, named for its fuzz target and its hash."""

    def __init__(self, root: Path, store: str) -> None:
        digest = hashlib.sha256(store.encode(errors="surrogatepass")).hexdigest()[:8]
        name = re.sub(r"[^A-Za-z0-9_]+", "-", store)[-60:].strip("-")
        self.failures = root / "fuzz" / f"{name}-{digest}" / "failures"
        self.inputs = self.failures.with_name(_FORMAT_DIRECTORY)

    def add(self, inputs: list[Input]) -> None:
        """Keeps only the newest `MAX_INPUTS` files."""
        for target, data in inputs:
            digest = hashlib.sha256(data).hexdigest()[:16]
            write_atomically(self.inputs / f"{target}.{digest}.input", data)
        files = find_files(self.inputs, "*.input") if inputs else ()
        for path in sorted(files, key=lambda file: file.stat().st_mtime_ns)[:-MAX_INPUTS]:
            path.unlink(missing_ok=True)
