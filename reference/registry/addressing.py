"""Resolving a name or description to an agent, with suggestions when none matches."""

import difflib
from typing import Literal

import attrs

from pytest_sema.reference.registry.access import Access
from pytest_sema.reference.registry.core import RegistryCore
from pytest_sema.reference.registry.handle import AgentHandle
from pytest_sema.reference.registry.output import TaskReport, format_label
from pytest_sema.reference.registry.table import Label, make_labels, normalize_label

_MAX_CANDIDATES = 10


@attrs.frozen
class NameFound:
    agent_id: str
    status: Literal["found"] = attrs.field(default="found", init=False)


@attrs.frozen
class NameAmbiguous:
    message: str
    status: Literal["ambiguous"] = attrs.field(default="ambiguous", init=False)


@attrs.frozen
class NameNotFound:
    suggestion: str | None = None
    status: Literal["not_found"] = attrs.field(default="not_found", init=False)


@attrs.frozen
class RunningFooter:
    named: tuple[str, ...] = ()
    """Names that `resolve_name` accepts unchanged."""
    background: tuple[str, ...] = ()
    """`id (description)` of the agents that have no name."""


def not_found_tail(footer: RunningFooter) -> str:
    lists = {"Running named agents": footer.named, "Running background agents": footer.background}
    return "".join(f"\n{title}: {', '.join(items)}" for title, items in lists.items() if items)


class Addressing(RegistryCore):
    def resolve_name(
        self, name: str, access: Access, *, prefer_running: bool = False
    ) -> NameFound | NameAmbiguous | NameNotFound:
        """Match this process's handles by name, then by description; exact before normalized.

        A name resolves to the latest agent registered with it. Descriptions are not unique, so one
        must match exactly one running agent or, if none is running, exactly one agent.
        """
        for label in make_labels("name", name):
            if (handle := self._find_latest(access, label, prefer_running)) is not None:
                return NameFound(handle.id)
        for label in make_labels("description", name):
            matches = self._table.visible(access, "running", label)
            matches = matches or self._table.visible(access, None, label)
            if len(matches) == 1:
                return NameFound(matches[0].id)
            if matches:
                candidates = ", ".join(map(_format_agent, matches[-_MAX_CANDIDATES:]))
                count = f"{len(matches)} agents match {format_label(name)!r}"
                return NameAmbiguous(f"{count}. Use an id; the latest are: {candidates}")
        return NameNotFound(self._suggest_name(name, access))

    def _find_latest(
        self, access: Access, label: Label, prefer_running: bool
    ) -> AgentHandle | None:
        running = self._table.find_latest_running(access, label) if prefer_running else None
        return running or self._table.latest(access, label)

    def _suggest_name(self, name: str, access: Access) -> str | None:
        rows = (handle.row for handle in self._table.visible(access, "running"))
        known_labels = (
            format_label(row.get("name") or row.get("description") or "") for row in rows
        )
        by_normalized = {normalize_label(text): text for text in known_labels if text}
        matches = difflib.get_close_matches(normalize_label(format_label(name)), by_normalized, n=1)
        return by_normalized[matches[0]] if matches else None

    def running_labels(self, access: Access) -> list[str]:
        """`id (description)` of every running agent that the caller can see, named or not."""
        return [_format_agent(handle) for handle in self._table.visible(access, "running")]

    def running_footer(self, access: Access) -> RunningFooter:
        running = self._table.visible(access, "running")
        names = (handle.row["name"] for handle in running if handle.row.get("name"))
        unnamed = (handle for handle in running if not handle.row.get("name"))
        return RunningFooter(tuple(dict.fromkeys(names)), tuple(map(_format_agent, unnamed)))

    def _report_not_found(self, agent_id: str, access: Access) -> TaskReport:
        """Report a missing and an inaccessible agent identically, to hide the latter."""
        tail = not_found_tail(self.running_footer(access))
        return TaskReport(
            f"No agent has the id {format_label(agent_id)!r}.{tail}", error="not_found"
        )


def _format_agent(handle: AgentHandle) -> str:
    label = handle.row.get("description") or handle.row.get("name")
    return f"{handle.id} ({format_label(label)})" if label else handle.id
