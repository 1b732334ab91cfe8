import inspect
import secrets

import pytest

from pytest_sema import reference


@pytest.fixture
def namespace():
    return f"sema_{secrets.token_hex(8)}"


@pytest.fixture
def open_store(request, tmp_path, namespace):
    """Open a handle on this test's storage: `open_store("Sqlite", "WorkflowRun")`."""
    handles = []

    def open_store(backend, kind, **options):
        store_class = getattr(reference, f"{backend}{kind}Store")
        parameters = inspect.signature(store_class).parameters
        if "path" in parameters:
            options["path"] = tmp_path
        if "dsn" in parameters:
            options |= {"dsn": request.getfixturevalue("postgres_dsn"), "namespace": namespace}
        handles.append(store := store_class(**options))
        return store

    yield open_store
    for handle in handles:
        if hasattr(handle, "close"):
            handle.close()
