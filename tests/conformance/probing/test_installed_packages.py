"""A race inside an installed package is found, or the package is named as not traced."""

import importlib
import re
import sys
from pathlib import Path

import pytest

from pytest_sema import Target, UnusableError, check_store
from pytest_sema.config import get_plugin_config
from pytest_sema.conformance.api import load_store
from pytest_sema.conformance.checks.store_coverage import measure_coverage
from pytest_sema.conformance.contracts.tool_results.clauses import get, put
from pytest_sema.conformance.execution.executor import CaseExecutor
from pytest_sema.conformance.failures.shrinking import Shrinker
from pytest_sema.conformance.program import Case, ScheduleEntry

LIBRARY = """
import hashlib, json, os, uuid

def validate(round_count):
    for _ in range(round_count):
        pass

class MemoryCache:
    def __init__(self, round_count):
        self.rows, self.round_count = {}, round_count

    def add(self, key, value):
        validate(self.round_count)
        if key not in self.rows:
            self.rows[key] = value

    def get(self, key):
        return self.rows.get(key)

class FileCache:
    def __init__(self, directory):
        self.directory = directory

    def get_path(self, key):
        return self.directory / hashlib.sha256(json.dumps(key).encode()).hexdigest()

    def add(self, key, value):
        validate(100)
        if not self.get_path(key).exists():
            temporary_path = self.directory / uuid.uuid4().hex
            temporary_path.write_text(json.dumps(value))
            os.replace(temporary_path, self.get_path(key))

    def get(self, key):
        path = self.get_path(key)
        return json.loads(path.read_text()) if path.exists() else None
"""
STORES = """
import vendor_cache

class Store:
    def __init__(self, cache):
        self.cache = cache

    def put(self, ref, text):
        self.cache.add(ref, text)

    def get(self, ref):
        return self.cache.get(ref)

class ValidatingStore:
    def __init__(self):
        self.rows = {}

    def put(self, ref, text):
        if ref not in self.rows:
            vendor_cache.validate(1)
            self.rows[ref] = text

    def get(self, ref):
        return self.rows.get(ref)

def open_in_memory(round_count):
    return Store(vendor_cache.MemoryCache(int(round_count)))

def open_files(path):
    return Store(vendor_cache.FileCache(path))
"""
CLAUSE = "tool_results.put.atomic"


@pytest.fixture(autouse=True)
def install_library(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/vendor_cache.py").write_text(LIBRARY)
    (tmp_path / "vendor_stores.py").write_text(STORES)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    yield
    for module in ("vendor_cache", "vendor_stores"):
        sys.modules.pop(module, None)


def check_in_memory(round_count, **settings):
    target, options = "vendor_stores:open_in_memory", {"round_count": round_count}
    return check_store(target, "tool_results", options=options, only=[CLAUSE], **settings)


def test_the_package_that_holds_an_in_memory_store_is_traced():
    verdict = check_in_memory(100)
    assert [failure.clause for failure in verdict.failures] == [CLAUSE]
    assert re.search(r"paused at vendor_cache.py:\d+ \(vendor_cache\)", str(verdict))


def test_shrinking_moves_a_pause_from_a_package_to_the_store():
    pause = ScheduleEntry(0, "vendor_cache.py:6")
    case = Case([], [[put("first")], [put("second"), get()]], [get()], (pause,))
    subject = load_store(Target("vendor_stores:ValidatingStore", "tool_results"))
    with CaseExecutor(subject) as executor:
        shrinker = Shrinker(executor, executor.run(case).counterexample)
        shrinker.shrink()
    assert shrinker.best.case.schedule[0].at.startswith("vendor_stores.py:")


@pytest.mark.parametrize("trace", [[], ["vendor_cache"]])
def test_coverage_includes_a_traced_package_only_on_request(trace):
    target, arcs = Target("vendor_stores:ValidatingStore", "tool_results"), {}
    subject = load_store(target, trace=trace)
    assert "vendor_cache" in subject.capabilities.own_code.packages
    with measure_coverage(subject, arcs):
        pass
    assert sorted(Path(file).stem for file in arcs) == [*trace, "vendor_stores"]


def test_a_package_that_is_not_traced_is_named():
    assert any("--sema-trace=vendor_cache" in note for note in check_in_memory(500).total.notes)


def test_a_package_is_traced_on_request():
    verdict = check_in_memory(500, trace=["vendor_cache"])
    assert [failure.clause for failure in verdict.failures] == [CLAUSE]
    assert not any("--sema-trace" in note for note in verdict.total.notes)


def test_the_option_and_the_ini_key_name_packages(pytester):
    pytester.makeini("[pytest]\nsema_trace = vendor_cache")
    config = pytester.parseconfigure("--sema-trace=redis")
    assert get_plugin_config(config).settings.traced_packages == {"vendor_cache", "redis"}


def test_an_unknown_package_is_a_usage_error():
    with pytest.raises(UnusableError, match="cannot trace 'vendor-cache'"):
        check_in_memory(1, trace=["vendor-cache"])


def test_a_race_between_processes_inside_a_large_package_is_found():
    clause = "tool_results.process.atomic"
    verdict = check_store("vendor_stores:open_files", "tool_results", only=[clause])
    assert [failure.clause for failure in verdict.failures] == [clause]
