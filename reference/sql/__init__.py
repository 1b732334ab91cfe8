"""All five store kinds, in SQL that runs on both SQLite and PostgreSQL.

A write is one conditional statement, or a transaction that locks the rows that it reads, so the
database serializes races and a crash leaves no partial write. Records are JSON in text columns,
because `jsonb` rejects NUL and lone surrogates.
"""
