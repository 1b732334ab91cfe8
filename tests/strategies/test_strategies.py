import itertools
import json
import math
import posixpath
import re
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, seed, settings

from pytest_sema import strategies
from pytest_sema.conformance.contracts.journal.entries import ENTRY
from pytest_sema.conformance.contracts.runs.model import RUN
from pytest_sema.conformance.shapes import matches_shape
from pytest_sema.strategies.dice import YEAR_3000, Dice
from pytest_sema.strategies.names import build_id_families
from pytest_sema.strategies.payloads import EDGE_CASE_VALUES, NUL_AND_SURROGATE_TEXT

NUL_OR_SURROGATE = re.compile("[\x00\ud800-\udfff]")
ID = re.compile("[A-Za-z0-9_-]{1,64}")
FAMILIES = build_id_families()


def for_all(strategy):
    quick_settings = settings(max_examples=100, database=None, deadline=None, derandomize=False,
                     suppress_health_check=list(HealthCheck))  # fmt: skip
    return lambda test: seed(0)(quick_settings(given(strategy)(test)))


def assert_is_payload(value, max_depth=20):
    if isinstance(value, dict | list):
        assert max_depth > 0
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            assert_is_payload(item, max_depth - 1)
    elif isinstance(value, str):
        assert not NUL_OR_SURROGATE.search(value)
    elif isinstance(value, float):
        assert math.isfinite(value)
    else:
        assert value is None or abs(value) <= 2**53


def assert_is_scope(scope):
    assert scope.isprintable()
    assert 1 <= len(scope.encode()) <= 64


def assert_stays_in_directory(*names):
    path = posixpath.normpath(posixpath.join("/root_directory", *names))
    assert f"{path}/".startswith("/root_directory/")


@for_all(strategies.ids())
def test_ids_are_those_that_every_store_must_accept(name):
    assert ID.fullmatch(name)


@for_all(strategies.scopes())
def test_scopes_are_those_that_every_store_must_accept(scope):
    assert_is_scope(scope)
    assert_stays_in_directory(scope)


@for_all(strategies.texts() | strategies.json_values())
def test_payloads_are_within_the_limits(value):
    assert_is_payload(value)


def test_awkward_values_leave_room_for_the_record_around_them():
    for value in EDGE_CASE_VALUES:
        assert_is_payload(value, max_depth=17)


@for_all(strategies.json_values(nul_and_surrogates=True))
def test_json_can_carry_the_surrogates(value):
    assert json.loads(json.dumps(value)) == value


@pytest.mark.parametrize("text", NUL_AND_SURROGATE_TEXT, ids=ascii)
def test_no_high_surrogate_precedes_a_low_one(text):
    assert NUL_OR_SURROGATE.search(text)
    assert not re.search("[\ud800-\udbff][\udc00-\udfff]", text)


@for_all(strategies.journal_entries())
def test_journal_entries_are_well_formed(entry):
    ordinal, digest = entry["callKey"].split(":")
    assert matches_shape(ENTRY, entry)
    assert 0 <= int(ordinal) < 2**31
    assert ID.fullmatch(digest)
    assert_is_payload(entry)


@for_all(strategies.workflow_runs())
def test_workflow_runs_are_well_formed(run):
    assert matches_shape(RUN, run)
    assert "rev" not in run
    assert ID.fullmatch(run["id"])
    assert_is_scope(run["scope"])
    assert all(
        0 <= run.get(field, 0) <= YEAR_3000 for field in ("createdAt", "startedAt", "endedAt")
    )
    assert 0 <= run["stats"]["tokens"] + run["stats"]["nested"]["tokens"] <= 2**53
    assert_is_payload(run)


def test_no_family_escapes_a_directory():
    for family in FAMILIES:
        for length in (1, 2):
            for names in itertools.product(family.ids + family.scopes, repeat=length):
                assert_stays_in_directory(*names)


def test_family_members_differ_and_hold_no_nul_or_surrogate():
    for family in FAMILIES:
        assert len(set(family.ids)) == len(set(family.scopes)) == 2
        assert_is_payload([*family.ids, *family.scopes])


def test_families_share_no_name():
    uses = Counter(name for family in FAMILIES for name in {*family.ids, *family.scopes})
    assert set(uses.values()) == {1}


def test_dice_decode_every_combination_from_one_integer():
    rolls = {(dice.below(3), dice.pick("ab"), dice.one_in(2)) for dice in map(Dice, range(12))}
    assert rolls == set(itertools.product(range(3), "ab", (False, True)))
