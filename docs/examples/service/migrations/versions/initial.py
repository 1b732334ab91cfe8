"""Create the journal's and the run store's tables."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "initial"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "entries",
        Column("scope", Text, primary_key=True),
        Column("run_id", Text, primary_key=True),
        Column("ordinal", Integer, primary_key=True),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "claims",
        Column("scope", Text, primary_key=True),
        Column("source_run_id", Text, primary_key=True),
        Column("holder", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
    )
    op.create_table(
        "runs",
        Column("id", Text, primary_key=True),
        Column("scope", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("ended_at", BigInteger),
        Column("session", Text, nullable=False),
        Column("body", Text, nullable=False),
        Column("rev", BigInteger, nullable=False),
    )
    op.create_index("runs_by_scope", "runs", ["scope", "created_at"])
