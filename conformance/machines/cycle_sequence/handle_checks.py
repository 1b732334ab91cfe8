"""Compares what a registry reports about its handles with `handle_model`."""

import itertools
from typing import Any

from pytest_sema.conformance.machines.cycle_sequence.handle_model import (
    LABELS,
    NOT_FOUND,
    HandleModel,
    QuiescenceWatcher,
    filter_running,
    filter_visible,
    list_resolutions,
)
from pytest_sema.conformance.machines.registry.port import ClauseChecker
from pytest_sema.conformance.machines.registry.scripts.context import get_status
from pytest_sema.reference.registry import Access

_QUERIES = [*LABELS, "\N{FULLWIDTH LATIN CAPITAL LETTER B}UILDER", "Testor", "?"]
_TREES = [("main", "chat"), ("main", "sub"), ("main", "far"), ("other", "chat")]


def check_statuses(check: ClauseChecker, port: Any, handles: list[HandleModel]) -> None:
    for handle in handles:
        check.expect_one_of(
            f"the status of {handle.id}", get_status(port, handle.id), handle.status
        )
        if handle.status == "running":
            check.expect_one_of(
                f"whether {handle.id} is aborted", handle.abort.signal.aborted, False
            )


def check_names(
    check: ClauseChecker, port: Any, handles: list[HandleModel], access: Access
) -> None:
    visible = filter_visible(handles, access)
    labels = [*(handle.id, handle.spec.name, handle.spec.description) for handle in visible]
    for query, options in itertools.product(_QUERIES, ({}, {"prefer_running": True})):
        result = port.resolve_name(query, access, **options)
        actual = result.agent_id if result.status == "found" else result.status
        allowed = sorted(list_resolutions(query, visible, prefer_running=bool(options)))
        check.expect_one_of(f"resolve_name({query!a}) with {options}", actual, *allowed)
        if actual == NOT_FOUND and (suggestion := result.suggestion) is not None:
            is_visible = any(label in suggestion for label in labels if label)
            check.expect(
                is_visible, "a suggestion to name an agent visible to the caller", suggestion
            )


async def check_listings(
    check: ClauseChecker, port: Any, handles: list[HandleModel], access: Access
) -> None:
    listed = filter_running(filter_visible(handles, access))
    unnamed = [handle for handle in listed if not handle.spec.name]
    names = sorted({handle.spec.name for handle in listed if handle.spec.name})
    footer = port.running_footer(access)
    check.expect_one_of("the footer's names", sorted(set(footer.named)), names)
    _check_lines(check, "running_labels", port.running_labels(access), listed)
    _check_lines(check, "the footer's unnamed agents", footer.background, unnamed)
    for method in (port.poll, port.stop):
        content = (await method("unknown", access)).content
        actual_ids = [handle.id for handle in handles if handle.id in content]
        check.expect_one_of(
            "the ids in a not-found result", actual_ids, [handle.id for handle in unnamed]
        )
        has_names = all(name in content for name in names)
        check.expect(has_names, f"a not-found result to list {names}", content)


def _check_lines(
    check: ClauseChecker, title: str, lines: list[str], handles: list[HandleModel]
) -> None:
    actual_ids = sorted(line.split(" ")[0] for line in lines)
    check.expect_one_of(f"the ids in {title}", actual_ids, sorted(handle.id for handle in handles))
    for handle in handles:
        if description := handle.spec.description:
            labels = (description, handle.spec.name or description)
            is_listed = any(f"{handle.id} ({label})" in lines for label in labels)
            check.expect(is_listed, f"'{handle.id} ({description})' in {title}", lines)


def check_active_handles(check: ClauseChecker, port: Any, handles: list[HandleModel]) -> None:
    for tree in _TREES:
        expected = sorted(
            handle.id
            for handle in filter_running(handles)
            if (handle.spec.scope, handle.root_session_id) == tree
        )
        actual = sorted(port.active_delegation_handles(*tree))
        check.expect_one_of(f"the active handles of {tree}", actual, expected)


def check_watcher(
    check: ClauseChecker, watcher: QuiescenceWatcher, handles: list[HandleModel]
) -> None:
    watched = filter_visible(handles, watcher.access)
    if watcher.was_notified or watcher.is_cancelled or filter_running(watched):
        allowed = [int(watcher.was_notified)]
    else:  # whether a parked agent delays the notification is unspecified
        allowed = [0, 1] if any(handle.is_live for handle in watched) else [1]
    check.expect_one_of(
        f"calls to the watcher of {watcher.access.owner!r}", watcher.call_count, *allowed
    )
    watcher.was_notified = bool(watcher.call_count)
