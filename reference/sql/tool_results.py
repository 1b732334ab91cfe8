"""The tool-result store in SQL."""

from collections.abc import Mapping
from typing import ClassVar

from pytest_sema.reference.encoding import compact_json
from pytest_sema.reference.sql.database import SqlStore


class SqlToolResultStore(SqlStore):
    KIND = "tool_results"
    TABLES: ClassVar[Mapping[str, str]] = {
        "tool_results": "ref TEXT NOT NULL PRIMARY KEY, output TEXT NOT NULL",
    }

    def put(self, ref: str, text: str) -> None:
        self._db.execute(
            """INSERT INTO {ns}_tool_results (ref, output) VALUES (:ref, :output)
            ON CONFLICT (ref) DO NOTHING""",
            ref=ref,
            output=compact_json(text),
        )

    def get(self, ref: str) -> str | None:
        rows = self._db.execute("SELECT output FROM {ns}_tool_results WHERE ref = :ref", ref=ref)
        return self._decode(rows[0][0], str, ref) if rows else None
