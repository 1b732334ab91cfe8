"""Restarts a test's own server, and waits for it. Usage: python restart_server.py ADDRESS"""

import contextlib
import os
import signal
import sys
import time

lazy import psycopg
lazy import redis

TIMEOUT_S = 30


def wait_until(predicate, errors):
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(errors):
            if predicate():
                return
        time.sleep(0.01)
    raise TimeoutError(f"the server did not restart within {TIMEOUT_S} s")


def restart_postgres(dsn):
    """When one of its processes is killed, PostgreSQL ends the others and runs crash recovery."""

    def get_checkpointer_pid():
        with psycopg.connect(dsn) as connection:
            query = "SELECT max(pid) FROM pg_stat_activity WHERE backend_type = 'checkpointer'"
            return connection.execute(query).fetchone()[0]

    old_pid = get_checkpointer_pid()
    os.kill(old_pid, signal.SIGKILL)
    wait_until(lambda: get_checkpointer_pid() not in (None, old_pid), psycopg.OperationalError)


def restart_redis(url):
    client = redis.Redis.from_url(url)
    old_run_id = client.info()["run_id"]
    with contextlib.suppress(redis.ConnectionError):
        client.execute_command("DEBUG", "RESTART")
    wait_until(lambda: client.ping() and client.info()["run_id"] != old_run_id, redis.RedisError)


if __name__ == "__main__":
    [address] = sys.argv[1:]
    (restart_redis if address.startswith("redis") else restart_postgres)(address)
