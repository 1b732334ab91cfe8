"""One connection pool for both stores, and the migration of a schema."""

import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, NullPool
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.schema import CreateSchema, DropSchema

from service.journal import Journal
from service.runs import Runs


def get_epoch_ms() -> int:
    return time.time_ns() // 1_000_000


def create_engine(dsn: str, namespace: str, **options: object) -> AsyncEngine:
    connect_args = {"dsn": dsn, "server_settings": {"search_path": namespace}}
    return create_async_engine("postgresql+asyncpg://", connect_args=connect_args, **options)


class Backend:
    def __init__(
        self,
        dsn: str,
        namespace: str,
        clock: Callable[[], int] = get_epoch_ms,
        claim_ttl_ms: int = 3_600_000,
        max_result_bytes: int = 1_048_576,
    ) -> None:
        # Each store method is one statement, so it needs no explicit transaction.
        self.engine = create_engine(
            dsn, namespace, isolation_level="AUTOCOMMIT", pool_size=4, max_overflow=0
        )
        self.journal = Journal(self.engine, clock, claim_ttl_ms, max_result_bytes)
        self.runs = Runs(self.engine)

    async def aclose(self) -> None:
        await self.engine.dispose()


def upgrade_schema(connection: Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")))
    command.upgrade(config, "head")


async def migrate(dsn: str, namespace: str) -> AsyncIterator[None]:
    engine = create_engine(dsn, namespace, poolclass=NullPool)
    async with engine.begin() as connection:
        await connection.execute(CreateSchema(namespace))
        await connection.run_sync(upgrade_schema)
    yield
    async with engine.begin() as connection:
        await connection.execute(DropSchema(namespace, cascade=True))
