from typing import Any

from sqlalchemy import CursorResult, Executable
from sqlalchemy.ext.asyncio import AsyncEngine


async def execute_statement(engine: AsyncEngine, statement: Executable) -> CursorResult[Any]:
    """The result is buffered, so it outlives the pooled connection."""
    async with engine.connect() as connection:
        return await connection.execute(statement)
