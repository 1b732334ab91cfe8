"""Under xdist, the checks that share work go to one worker."""

import re


def test_each_work_unit_runs_on_one_worker_and_every_test_runs_once(run, project):
    project.makepyfile(test_own="def test_one(): pass\ndef test_two(): pass")
    arguments = ["--sema-store=stores:Journal", "-k", "own or race or ttl or timelines"]
    result = run(*arguments, "-v", "-n2", plugins=["xdist"])
    assert result.ret == 0, result.text
    reports = re.findall(r"^\[(gw\d)\] .*? \S+::(\S+)", result.text, re.MULTILINE)
    workers = {name: worker for worker, name in reports}
    assert len(workers) == len(reports)
    assert {"test_one", "test_two"} < workers.keys()
    assert workers["journal.claim.atomic"] == workers["schedules"]
    assert workers["journal.claim.expires"] == workers["timelines"] != workers["schedules"]
