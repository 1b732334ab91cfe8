"""The tables, which each engine maps to its schema. JSON is text, since jsonb rejects NUL."""

from sqlalchemy import BigInteger, Column, Index, Integer, MetaData, Table, Text

metadata = MetaData()

entries = Table(
    "entries",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("run_id", Text, primary_key=True),
    Column("ordinal", Integer, primary_key=True),
    Column("body", Text),
)
claims = Table(
    "claims",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("source_run_id", Text, primary_key=True),
    Column("holder", Text),
    Column("expires_at", BigInteger),
)
runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text),
    Column("status", Text),
    Column("created_at", BigInteger),
    Column("ended_at", BigInteger),
    Column("session", Text),
    Column("body", Text),
    Column("rev", BigInteger),
    Index("runs_by_scope", "scope", "created_at"),
)
