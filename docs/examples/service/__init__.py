"""A service's storage layer: async SQLAlchemy on PostgreSQL, migrated by Alembic.

From docs/examples:

pytest --sema-store=service:Backend --sema-setup=service:migrate \
    --sema-option dsn=postgresql://...
"""

from service.backend import Backend, migrate

__all__ = ["Backend", "migrate"]
