from tests.support.node import node, tsc, tsx
from tests.support.projects import project, run
from tests.support.servers import postgres_dsn, redis_url

__all__ = ["node", "postgres_dsn", "project", "redis_url", "run", "tsc", "tsx"]
