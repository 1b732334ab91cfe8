"""Run stores with faults in `put`, `get` or `update`."""

import asyncio
import copy
import json
import struct
import urllib.parse
import zlib

from tests.subjects.baseline.common import AlreadyExistsError, JsonDirectory
from tests.subjects.baseline.sequential import FileRuns, Runs, SqliteRuns
from tests.support.faults import register_store_fault


@register_store_fault("runs.put.stored")
class EveryNewRunIsRunning(Runs):
    def put(self, run_id, run):
        super().put(run_id, run | {"status": "running"})


@register_store_fault("runs.put.create-once")
class PutOverwrites(FileRuns):
    def put(self, run_id, run):
        self.rows[run_id] = run | {"rev": 0}


@register_store_fault("runs.put.create-once")
class LetsTheDriverErrorOut(SqliteRuns):
    def put(self, run_id, run):
        row = (run_id, run["scope"], run["createdAt"], self.encode(run))
        self.execute_update("INSERT INTO runs VALUES (?, ?, ?, 0, ?)", *row)


@register_store_fault("runs.put.create-once")
class WritesBeforeItRaises(Runs):
    def put(self, run_id, run):
        previous = self.rows.pop(run_id, None)
        super().put(run_id, run)
        if previous:
            raise AlreadyExistsError("workflow_run")


@register_store_fault("runs.put.ids-global")
class IdsBelongToAScope(SqliteRuns):
    schema = """CREATE TABLE IF NOT EXISTS runs
                (id TEXT, scope TEXT, created INT, rev INT, body TEXT, UNIQUE (id, scope))"""


@register_store_fault("runs.get.unknown-none")
class GetRaisesIfMissing(Runs):
    async def get(self, run_id):
        return copy.deepcopy(self.rows[run_id])


@register_store_fault("runs.update.stored", field_row=6)
class UnchangedMeansLost(Runs):
    def update(self, run_id, scope, run, *, expect_rev=None):
        is_changed = run | {"rev": 0} != self.rows.get(run_id, {}) | {"rev": 0}
        return is_changed and super().update(run_id, scope, run, expect_rev=expect_rev)


@register_store_fault("runs.update.stored")
class KeepsTheFirstCreatedAt(Runs):
    def build_next_row(self, current, run):
        return super().build_next_row(current, run | {"createdAt": current["createdAt"]})


@register_store_fault("runs.update.replaces")
class UpdateMerges(Runs):
    def build_next_row(self, current, run):
        return super().build_next_row(current, current | run)


@register_store_fault("runs.update.never-inserts")
class UpdateInserts(Runs):
    def update(self, run_id, scope, run, *, expect_rev=None):
        self.rows.setdefault(run_id, self.copy_in(run) | {"rev": 0})
        return super().update(run_id, scope, run, expect_rev=expect_rev)


@register_store_fault("runs.update.wrong-scope", field_row=19)
class UpdateIgnoresScope(Runs):
    def can_update(self, current, scope, expect_rev):
        return expect_rev in (None, current["rev"])


@register_store_fault("runs.update.stale-rev")
class AcceptsARevFromTheFuture(Runs):
    def can_update(self, current, scope, expect_rev):
        return current["scope"] == scope and (expect_rev is None or expect_rev >= current["rev"])


@register_store_fault("runs.update.live-rev")
class ComparesTheRevAsText(Runs):
    def can_update(self, current, scope, expect_rev):
        return current["scope"] == scope and expect_rev in (None, str(current["rev"]))


@register_store_fault("runs.update.bumps-rev")
class KeepsTheRevThatItWasSent(Runs):
    def build_next_row(self, current, run):
        return run | {"rev": run.get("rev") or current["rev"] + 1}


@register_store_fault("runs.update.bumps-rev", check="sequence")
class RetryResetsTheRev(Runs):
    def build_next_row(self, current, run):
        is_restart = current["status"] == "failed" and run["status"] == "running"
        return run | {"rev": 1 if is_restart else current["rev"] + 1}


@register_store_fault("runs.numbers.zero-is-a-value", field_row=25)
class RevZeroMeansAnyRev(Runs):
    def can_update(self, current, scope, expect_rev):
        return super().can_update(current, scope, expect_rev or None)


@register_store_fault("runs.numbers.exact", field_row=23)
class TimeIsSinglePrecision(Runs):
    def copy_in(self, run):
        (created,) = struct.unpack("f", struct.pack("f", run["createdAt"]))
        return super().copy_in(run | {"createdAt": created})


@register_store_fault("runs.numbers.exact", field_row=23)
class TokensSaturateAt32Bits(Runs):
    def copy_in(self, run):
        stats = run["stats"] | {"tokens": min(run["stats"]["tokens"], 2**31 - 1)}
        return super().copy_in(run | {"stats": stats})


@register_store_fault("runs.call.result-type")
class UpdateReturnsTheRowCount(SqliteRuns):
    def update(self, run_id, scope, run, *, expect_rev=None):
        return int(super().update(run_id, scope, run, expect_rev=expect_rev))


@register_store_fault("runs.call.no-unnamed-error", check="runs.list.complete")
class SummaryNeedsAPhase(Runs):
    def summarize_run(self, run):
        return super().summarize_run(run) | {"currentPhase": run["phases"][-1]["title"]}


@register_store_fault("runs.call.returns", timeout=0.5)
class FailedPutKeepsItsConnection(Runs):
    def __init__(self):
        super().__init__()
        self.pool = asyncio.Semaphore(1)

    async def put(self, run_id, run):
        await self.pool.acquire()
        super().put(run_id, run)
        self.pool.release()


@register_store_fault("runs.ids.accepted")
class IdsFitAUuid(Runs):
    def put(self, run_id, run):
        if len(run_id) > 36:
            raise ValueError("value too long for type character varying(36)")
        super().put(run_id, run)


@register_store_fault("runs.ids.distinct", field_row=21)
class PadsWithSpaces(SqliteRuns):
    name_type = "TEXT COLLATE RTRIM"


@register_store_fault("runs.ids.distinct")
class NamesHaveNumericAffinity(SqliteRuns):
    name_type = "STRING"


class UrlQuotedDirectory(JsonDirectory):
    def get_path(self, key):
        return self.directory / f"{urllib.parse.quote(key, safe='')}.json"


@register_store_fault("runs.ids.distinct", check="runs.ids.accepted")
class SharesAFolderWithItsIndex(FileRuns):
    def __init__(self, path):
        self.rows = UrlQuotedDirectory(path)
        self.rows["index"] = {"scope": None, "version": 1}


@register_store_fault("runs.payload.round-trip")
class RoundsFloats(SqliteRuns):
    def encode(self, record):
        text = json.dumps(record)
        return json.dumps(json.loads(text, parse_float=lambda number: round(float(number), 14)))


@register_store_fault("runs.payload.nul-and-surrogates", field_row=22)
class StripsNul(Runs):
    def copy_in(self, run):
        name = {"name": run["name"].replace("\x00", "")} if run.get("name") else {}
        return super().copy_in(run | name)


@register_store_fault("runs.payload.unknown-fields")
class DropsPrivateFields(Runs):
    def copy_in(self, run):
        return super().copy_in({k: v for k, v in run.items() if not k.startswith("_")})


@register_store_fault("runs.payload.optional-none")
class EndedAtIsNeverNone(Runs):
    def get_end_time(self, run):
        return run.get("endedAt", run["createdAt"])


@register_store_fault("runs.alias.arguments", field_row=18)
class UpdateKeepsItsArgument(Runs):
    def update(self, run_id, scope, run, *, expect_rev=None):
        is_updated = super().update(run_id, scope, run, expect_rev=expect_rev)
        if is_updated:
            self.rows[run_id]["agents"] = run["agents"]
        return is_updated


@register_store_fault("runs.alias.results", field_row=18)
class GetCopiesOneLevel(Runs):
    def get(self, run_id):
        return copy.copy(self.rows.get(run_id))


@register_store_fault("runs.volume.large-values", field_row=24)
class DescriptionIsCutAt64KiB(Runs):
    def copy_in(self, run):
        truncated = {"description": run["description"][:65_535]} if run.get("description") else {}
        return super().copy_in(run | truncated)


@register_store_fault("runs.volume.large-values")
class CompressedRowIsLimitedTo64KiB(Runs):
    def copy_in(self, run):
        if len(zlib.compress(json.dumps(run).encode())) > 65_535:
            raise ValueError("data too long for column")
        return super().copy_in(run)


@register_store_fault("runs.payload.round-trip")
class StandsAPrivateLetterInForNul(Runs):
    def copy_in(self, run):
        return json.loads(json.dumps(run).replace(r"\ue000", r"\u0000"))


@register_store_fault("runs.volume.many-rows")
class RevIsOneByte(Runs):
    def build_next_row(self, current, run):
        return run | {"rev": (current["rev"] + 1) % 256}


@register_store_fault("runs.shared.visible", field_row=12)
class FailedPutLeavesItsTransactionOpen(SqliteRuns):
    lock_timeout_s = 0

    def put(self, run_id, run):
        self.db.commit()
        self.db.execute("BEGIN IMMEDIATE")
        super().put(run_id, run)
        self.db.commit()

    def update(self, run_id, scope, run, *, expect_rev=None):
        self.db.commit()
        return super().update(run_id, scope, run, expect_rev=expect_rev)

    def open_transaction(self):
        self.db.commit()
        return super().open_transaction()


@register_store_fault("runs.shared.visible", field_row=17)
class TrustsItsCache(SqliteRuns):
    def __init__(self, path):
        super().__init__(path)
        self.revs = {}

    def get(self, run_id):
        if run := super().get(run_id):
            self.revs.setdefault(run_id, run["rev"])
        return run

    def update(self, run_id, scope, run, *, expect_rev=None):
        matches_cache = expect_rev == self.revs.pop(run_id, None)
        return super().update(run_id, scope, run, expect_rev=None if matches_cache else expect_rev)

    def delete_runs(self, runs):
        self.revs.clear()
        return super().delete_runs(runs)


@register_store_fault("runs.shared.reopen")
class CloseDropsTheRows(SqliteRuns):
    def close(self):
        self.execute_update("DELETE FROM runs")
        super().close()
