"""SQL tool-result stores with missing or incomplete transactions."""

import json
import threading
from contextlib import ExitStack, nullcontext

import psycopg

from tests.support.faults import register_store_fault


@register_store_fault("tool_results.shared.open-race", check="stress", field_row=31)
class CreatesItsTableInOneStatement:
    """Concurrent CREATE TABLE statements race inside the server, so only stress exposes it."""

    open_lock = nullcontext()

    def __init__(self, dsn, namespace):
        self.db, self.table = psycopg.connect(dsn, autocommit=True), namespace
        with self.open_lock, ExitStack() as on_error:
            on_error.enter_context(self.db)
            self.db.execute(f"CREATE TABLE IF NOT EXISTS {namespace} (k text UNIQUE, v text)")
            on_error.pop_all()

    def put(self, ref, text):
        insert = f"INSERT INTO {self.table} VALUES (%s, %s) ON CONFLICT DO NOTHING"
        self.db.execute(insert, (ref, json.dumps(text)))

    def get(self, ref):
        row = self.db.execute(f"SELECT v FROM {self.table} WHERE k = %s", (ref,)).fetchone()
        return row and json.loads(row[0])

    def destroy(self):
        self.db.execute(f"DROP TABLE {self.table}")

    def close(self):
        self.db.close()


@register_store_fault("tool_results.shared.open-race", check="processes")
class CreatesItsTableUnderAThreadLock(CreatesItsTableInOneStatement):
    open_lock = threading.Lock()
