"""Sharing a namespace violation among the workers of one run, so that only one provokes it."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import attrs
import cattrs

from pytest_sema.conformance.config.subject import StoreUnderTest
from pytest_sema.conformance.failure import Failure
from pytest_sema.conformance.probing.isolation import NamespaceViolationError


@contextlib.contextmanager
def serialize_probe(subject: StoreUnderTest) -> Iterator[None]:
    """Workers probe `subject` in turn. Raises the `NamespaceViolationError` of an earlier one."""
    run_id, target = os.environ.get("PYTEST_XDIST_TESTRUNUID"), subject.config.target
    # The name of a closure does not identify the store that it builds.
    if (
        not run_id
        or os.name != "posix"
        or not subject.config.accepts_parameter("namespace")
        or "<" in target.name
    ):
        yield
        return
    import fcntl

    factory = subject.config.factory
    bound = (factory.args, factory.keywords) if isinstance(factory, functools.partial) else ()
    identity = ascii(
        (run_id, target.name, target.kind, target.directory, subject.config.values, bound)
    )
    digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
    path = Path(tempfile.gettempdir(), f"sema-probe-{digest}.json")
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if saved := file.read():
            raise NamespaceViolationError(cattrs.structure(json.loads(saved), Failure))
        try:
            yield
        except NamespaceViolationError as violation:
            saved = json.dumps(attrs.asdict(violation.failure))
            file.write(saved)
            raise
        finally:
            if not saved:
                path.unlink(missing_ok=True)
