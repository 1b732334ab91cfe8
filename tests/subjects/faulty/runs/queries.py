"""Run stores with faults in `list_by_scope` or `reap`."""

import collections
import json
import sqlite3

from tests.subjects.baseline.sequential import FileRuns, Runs, SqliteRuns
from tests.support.faults import register_store_fault


@register_store_fault("runs.list.complete")
class ListsOnlyRunningByDefault(Runs):
    def matches_filters(self, run, status, session):
        return super().matches_filters(run, status or "running", session)


@register_store_fault("runs.list.scope-isolated", field_row=19)
class SessionFilterReplacesTheScope(FileRuns):
    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        runs = self.rows.values() if session else self.select_scope(scope)
        runs = self.sort_newest_first(
            run for run in runs if self.matches_filters(run, status, session)
        )
        return [self.summarize_run(run) for run in runs[:limit]]


@register_store_fault("runs.list.newest-first", field_row=26)
class CreatedAtIsText(SqliteRuns):
    number_type = "TEXT"


@register_store_fault("runs.list.newest-first")
class SortsByStartedAt(Runs):
    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        summaries = super().list_by_scope(scope, status=status, limit=limit, session=session)
        return sorted(summaries, key=lambda summary: -summary["startedAt"])


@register_store_fault("runs.list.status-filter", field_row=29)
class StatusIndexOnlyGrows(Runs):
    def __init__(self):
        super().__init__()
        self.by_status = collections.defaultdict(set)

    def build_next_row(self, current, run):
        self.by_status[current["status"]].add(current["id"])
        return super().build_next_row(current, run)

    def matches_filters(self, run, status, session):
        return super().matches_filters(
            run, None if run["id"] in self.by_status[status] else status, session
        )


@register_store_fault("runs.list.limit", check="sequence", field_row=29)
class ReapLeavesIdsInTheIndex(Runs):
    def __init__(self):
        super().__init__()
        self.reaped = {}

    def delete_runs(self, runs):
        self.reaped |= {run["id"]: run for run in runs}
        return super().delete_runs(runs)

    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        runs = [run for run in (self.reaped | self.rows).values() if run["scope"] == scope]
        page = self.sort_newest_first(
            run for run in runs if self.matches_filters(run, status, session)
        )[:limit]
        return [self.summarize_run(run) for run in page if run["id"] in self.rows]


@register_store_fault("runs.list.session-filter")
class SessionlessRunsMatchAnySession(Runs):
    def matches_filters(self, run, status, session):
        return super().matches_filters(run, status, run.get("originatingSessionId") and session)


@register_store_fault("runs.ids.distinct", check="runs.list.session-filter")
class EmptySessionMeansNoFilter(Runs):
    def matches_filters(self, run, status, session):
        return super().matches_filters(run, status, session or None)


@register_store_fault("runs.ids.distinct", check="runs.list.session-filter")
class NoSessionIsIndexedAsEmpty(Runs):
    def matches_filters(self, run, status, session):
        indexed = run | {"originatingSessionId": run.get("originatingSessionId") or ""}
        return super().matches_filters(indexed, status, session)


@register_store_fault("runs.list.limit")
class LimitKeepsTheOldest(Runs):
    async def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        summaries = super().list_by_scope(scope, status=status, session=session)
        return summaries if limit is None else summaries[max(len(summaries) - limit, 0) :]


@register_store_fault("runs.list.filter-before-limit")
class LimitsBeforeFiltering(Runs):
    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        page = self.sort_newest_first(self.select_scope(scope))[:limit]
        return [
            self.summarize_run(run) for run in page if self.matches_filters(run, status, session)
        ]


@register_store_fault("runs.list.summary")
class LeavesOutNestedTokens(Runs):
    def summarize_run(self, run):
        return super().summarize_run(run) | {"tokens": run["stats"]["tokens"]}


@register_store_fault("runs.list.summary")
class ReportsZeroFailures(Runs):
    def summarize_run(self, run):
        return {"agentFailures": run.get("agentFailures")} | super().summarize_run(run)


@register_store_fault("runs.list.summary")
class CountsPhasesByTitle(Runs):
    def summarize_run(self, run):
        return super().summarize_run(run) | {"phaseCount": len({p["title"] for p in run["phases"]})}


@register_store_fault("runs.ids.distinct")
class ScopeIsAPattern(SqliteRuns):
    select = "SELECT body FROM runs WHERE scope GLOB ? ORDER BY created DESC"


@register_store_fault("runs.numbers.zero-is-a-value", field_row=25)
class LimitZeroMeansAll(Runs):
    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        return super().list_by_scope(scope, status=status, limit=limit or None, session=session)


@register_store_fault("runs.numbers.zero-is-a-value", field_row=25)
class KeepZeroMeansAll(Runs):
    def select_surplus(self, runs, keep):
        return runs[keep:] if keep else []


@register_store_fault("runs.numbers.zero-is-a-value", field_row=25)
class EndedAtZeroMeansAbsent(Runs):
    def get_end_time(self, run):
        return run.get("endedAt") or run["createdAt"]


@register_store_fault("runs.reap.no-policy")
class HasADefaultAge(Runs):
    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        if max_age_ms is None and keep is None:
            max_age_ms = 30 * 86_400_000
        return super().reap(scope, now, max_age_ms=max_age_ms, keep=keep)


@register_store_fault("runs.reap.max-age", field_row=28)
class AgesFromCreation(Runs):
    def get_end_time(self, run):
        return run["createdAt"]


@register_store_fault("runs.reap.max-age")
class AgeIsNotStrict(Runs):
    def select_expired(self, runs, now, max_age_ms):
        return super().select_expired(runs, now + 1, max_age_ms)


@register_store_fault("runs.reap.keep", field_row=27)
class KeepIsATimeCutOff(Runs):
    def select_surplus(self, runs, keep):
        return [
            run for run in runs[keep:] if not keep or run["createdAt"] < runs[keep - 1]["createdAt"]
        ]


@register_store_fault("runs.reap.keep")
class KeepsTheLastToEnd(Runs):
    def select_surplus(self, runs, keep):
        return sorted(runs, key=self.get_end_time, reverse=True)[keep:]


@register_store_fault("runs.reap.both-bounds")
class KeepsAmongTheSurvivors(Runs):
    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        return super().reap(scope, now, max_age_ms=max_age_ms) + super().reap(scope, now, keep=keep)


@register_store_fault("runs.reap.spares-running", field_row=28)
class AgesRunningRunsToo(Runs):
    def reap(self, scope, now, *, max_age_ms=None, keep=None):
        expired_runs = (
            []
            if max_age_ms is None
            else self.select_expired(self.select_scope(scope), now, max_age_ms)
        )
        return self.delete_runs(
            expired_runs + ([] if keep is None else self.select_finished(scope)[keep:])
        )


@register_store_fault("runs.reap.scope-isolated", field_row=19)
class ReapsEveryScope(FileRuns):
    def select_finished(self, scope):
        return self.sort_newest_first(
            run for run in self.rows.values() if run["status"] != "running"
        )


@register_store_fault("runs.reap.count")
class CountsARunOnceForEachBound(Runs):
    def delete_runs(self, runs):
        super().delete_runs(runs)
        return len(runs)


@register_store_fault("runs.volume.many-rows")
class PagesByTimeAlone(SqliteRuns):
    def select_scope(self, scope):
        query = (
            "SELECT body FROM runs WHERE scope = ? AND created < ? ORDER BY created DESC LIMIT 500"
        )
        runs = []
        while page := self.select_column(query, scope, runs[-1]["createdAt"] if runs else 2**53):
            runs += map(json.loads, page)
        return runs


@register_store_fault("runs.volume.many-rows", check="volume", profile="thorough", field_row=32)
class BindsOneVariableARow(SqliteRuns):
    def __init__(self):
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        self.db.executescript(self.schema.format(name="TEXT", number="INTEGER"))
        # Builds of SQLite differ. This is above the default profile's rows, yet quickly reached.
        self.db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 2000)

    def delete_runs(self, runs):
        placeholders = ", ".join("?" * len(runs))
        return self.execute_update(
            f"DELETE FROM runs WHERE id IN ({placeholders})", *(run["id"] for run in runs)
        )


@register_store_fault("runs.list.limit")
class LimitWrapsAt32Bits(Runs):
    def list_by_scope(self, scope, *, status=None, limit=None, session=None):
        limit = limit and limit % 2**32
        return super().list_by_scope(scope, status=status, limit=limit, session=session)


@register_store_fault("runs.reap.keep")
class KeepWrapsAt32Bits(Runs):
    def select_surplus(self, runs, keep):
        return runs[keep % 2**32 :]
