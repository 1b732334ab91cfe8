import os
import subprocess
import sys
import time

import pytest
import redis

SERVER_OWNER_SCRIPT = """
import time
from tests.support.servers import run_redis_server

with run_redis_server() as url:
    print(url, flush=True)
    time.sleep(60)
"""

REDIS_TEST_MODULE = """
from tests.support.servers import redis_url

def test_it(redis_url):
    assert redis_url
"""


@pytest.mark.usefixtures("redis_url")
def test_server_stops_when_its_parent_is_killed(pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", SERVER_OWNER_SCRIPT],
        cwd=pytestconfig.rootpath,
        stdout=subprocess.PIPE,
        text=True,
    ) as owner:
        with redis.Redis.from_url(owner.stdout.readline().strip()) as client:
            directory, pid = client.config_get("dir")["dir"], client.info()["process_id"]
        owner.kill()
    deadline = time.monotonic() + 10
    while os.path.exists(directory) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not os.path.exists(directory)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(("ci", "outcome"), [("", "skipped"), ("true", "errors")])
def test_missing_server_skips_except_in_ci(pytester, monkeypatch, ci, outcome):
    monkeypatch.setenv("PATH", str(pytester.path))
    monkeypatch.setenv("CI", ci)
    pytester.makepyfile(REDIS_TEST_MODULE)
    result = pytester.runpytest("-ra", "-p", "no:asyncio", "-p", "no:anyio")
    result.assert_outcomes(**{outcome: 1})
    result.stdout.fnmatch_lines(["*install the system package redis-server*"])
