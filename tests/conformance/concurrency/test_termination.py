import os
import signal
import subprocess
import sys

PROGRAM = """
import os, signal
from pytest_sema import check_store
from pytest_sema.reference import SqliteWorkflowRunStore

class Store(SqliteWorkflowRunStore):
    is_signalled = False

    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        if not Store.is_signalled:
            Store.is_signalled = True
            os.kill(os.getpid(), signal.SIGTERM)
        return super().reap(scope, now, max_age_ms=max_age_ms, keep=keep)

try:
    check_store(Store, profile="quick")
except KeyboardInterrupt:
    pass
"""


def test_sigterm_in_check_store_cleans_up_and_then_ends_the_process(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=False)
    assert process.returncode == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []
