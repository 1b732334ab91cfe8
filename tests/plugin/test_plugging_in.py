import collections

import pytest

ONE_CHECK = ("-k", "holder-regranted")


@pytest.mark.parametrize(
    "form",
    [
        "plain",
        "awaited",
        "generator",
        "async_generator",
        "context_manager",
        "async_context_manager",
        "Entered",
    ],
)
def test_each_form_of_factory_is_built_and_closed_exactly_once(run, project, form):
    result = run(f"--sema-store=stores:{form}", *ONE_CHECK)
    assert result.parseoutcomes()["passed"] == 1, result.text
    events = collections.Counter((project.path / "events.txt").read_text().split())
    assert events["open"] == events["close"] > 0


def test_each_path_is_destroyed_once(run, project):
    assert run("--sema-store=stores:Destroyable", "-k", "shared or process.visible").ret == 0
    events = [line.split() for line in (project.path / "events.txt").read_text().splitlines()]
    destroyed = sorted(path for event, path in events if event == "destroy")
    assert destroyed == sorted({path for event, path in events if event == "open"})


def test_a_file_is_found_by_a_path_with_spaces(run, project):
    (project.path / "stores.py").rename(project.mkdir("my stores") / "json.py")
    result = run("--sema-store=journal=my stores/json.py:Journal", *ONE_CHECK)
    assert result.parseoutcomes()["passed"] == 1, result.text


def test_the_ini_file_sets_everything_and_keeps_out_of_an_unrelated_run(run, project):
    project.makeini(
        """
        [pytest]
        sema_store =
            "stores:Journal"
            journal = stores:leaks
        sema_option = journal.dsn = somewhere
        sema_profile = quick
        sema_seed = 5
        sema_xfail = journal.release.missing-is-noop
        """
    )
    project.makepyfile(test_other="def test_other(): pass")
    whole = run(*ONE_CHECK, profile=None)
    assert whole.parseoutcomes()["passed"] == 2
    assert "sema: profile quick, seed 5" in whole.text
    unrelated = run("test_other.py", profile=None)
    unrelated.assert_outcomes(passed=1)
    assert "seed" not in unrelated.text
    assert run("test_other.py", "--sema", *ONE_CHECK).parseoutcomes()["passed"] == 2


def test_inactive_plugin_imports_no_heavy_module(run, project):
    project.makepyfile(
        """
        import sys
        def test_modules():
            prefixes = ("pytest_sema", "hypothesis", "jinja2")
            loaded = {name for name in sys.modules if name.startswith(prefixes)}
            light = ("", ".plugin", ".fixtures", ".hookspecs", ".lazy_imports", ".options")
            assert loaded == {"pytest_sema" + name for name in light}
        """
    )
    run(profile=None).assert_outcomes(passed=1)


def test_a_factorys_parameter_may_be_a_fixture(run, project):
    project.mkdir("tests").joinpath("conftest.py").write_text(
        "import pytest\n@pytest.fixture(scope='session')\ndef dsn(): return 'from a fixture'"
    )
    result = run("--sema-store=journal=stores:leaks", *ONE_CHECK)
    assert result.parseoutcomes()["passed"] == 1, result.text


def test_a_conftest_plugs_in_stores_that_need_fixtures(run, project):
    project.mkdir("tests").joinpath("conftest.py").write_text(
        """
import pytest

@pytest.fixture(params=["Journal", "ReleasesAnyone"])
def sema_store_factory(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)
    import stores
    return lambda clock, claim_ttl_ms: getattr(stores, request.param)(clock, claim_ttl_ms)
"""
    )
    result = run("--sema", "-m", "sema_examples and not sema_race")
    result.stdout.fnmatch_lines(
        [
            "replay: pytest --sema --sema-replay=*",
            "*tests/sema_store_factory?Journal? (journal)*",
            "* held, 0 violated*",
            "*tests/sema_store_factory?ReleasesAnyone? (journal)*",
            "* held, 1 violated*",
        ]
    )
    replay = result.text.partition("replay: pytest ")[2].splitlines()[0]
    run(*replay.split()).assert_outcomes(passed=1, failed=1)


def test_a_users_own_test_gets_each_store_and_its_clock(run, project):
    project.makepyfile(
        """
        import asyncio, inspect

        def claim(store, run):
            verdict = store.resume_claim(source_run_id="a", new_run_id=run, scope="s")
            return (asyncio.run(verdict) if inspect.isawaitable(verdict) else verdict)["granted"]

        def test_expiry(sema_store, sema_clock):
            assert claim(sema_store, "h") and not claim(sema_store, "x")
            before = sema_clock()
            sema_clock.advance(sema_clock.claim_ttl_ms + 1001)
            assert sema_clock() > before
            assert claim(sema_store, "x")
        """
    )
    stores = ["--sema-store=stores:Journal", "--sema-store=stores:AsyncJournal"]
    assert run(*stores, "-m", "not sema").parseoutcomes()["passed"] == 2
    without = run()
    without.assert_outcomes(errors=1)
    assert "no store is set" in without.text


def test_the_machines_can_be_run_and_given_more_rules(run, project):
    project.makepyfile(
        """
        from hypothesis import settings
        from hypothesis.stateful import rule, run_state_machine_as_test

        FEW = settings(max_examples=60, deadline=None, derandomize=True,
                       phases=["generate", "shrink"],
                       report_multiple_bugs=False)

        def test_expiry(ttl_eviction_machine):
            run_state_machine_as_test(ttl_eviction_machine, settings=FEW)

        def test_more_rules(claim_atomicity_machine):
            loads = []

            class Mine(claim_atomicity_machine):
                @rule()
                def load(self):
                    loads.append(self.journal.load("a", "s"))

            run_state_machine_as_test(Mine, settings=FEW)
            assert loads
        """
    )
    assert run("--sema-store=stores:AsyncJournal", "-m", "not sema").parseoutcomes()["passed"] == 2
    broken = run("--sema-store=stores:ReleasesAnyone", "-m", "not sema", "-k", "expiry")
    broken.stdout.fnmatch_lines(["*journal.release.*", "*= TtlEvictionMachine()", "*1 failed*"])


def test_another_package_supplies_a_contract_and_its_stores(run, project, request):
    toy = request.config.rootpath / "docs/examples/counter_contract.py"
    project.makeconftest(toy.read_text())
    project.makepyfile(
        racy="""
        class Counter:
            def __init__(self):
                self.counts = {}
            def bump(self, name):
                count = self.counts.get(name, 0) + 1
                self.counts[name] = count
                return count
            def read(self, name):
                return self.counts.get(name, 0)
        """
    )
    supplied = run("-v")
    assert supplied.ret == 0, supplied.text
    supplied.stdout.fnmatch_lines(["held *counter.bump.adds-one *", "held *counter.ids.distinct *"])
    run("--sema-store=racy:Counter").stdout.fnmatch_lines(["violated *counter.bump.atomic *"])
