"""Journals that record or load the wrong entries."""

import asyncio
import json
import re

from tests.subjects.baseline.common import get_ordinal
from tests.subjects.baseline.sequential import FileJournal, Journal, SqliteJournal, get_json_size
from tests.support.faults import register_store_fault


@register_store_fault("journal.append.recorded")
class SkipsFailedResults(Journal):
    def write_entry(self, entries, entry):
        if entry["result"]["status"] != "failed":
            super().write_entry(entries, entry)


@register_store_fault("journal.append.recorded", check="journal.load.ascending")
class StopsAtTheFirstGap(Journal):
    def load(self, run_id, scope):
        return [e for n, e in enumerate(super().load(run_id, scope)) if get_ordinal(e) == n]


@register_store_fault("journal.append.recorded", check="journal.append.overwrites")
class DropsWhatFollowsAnOverwrite(Journal):
    def write_entry(self, entries, entry):
        if get_ordinal(entry) in entries:
            for later in [number for number in entries if number > get_ordinal(entry)]:
                del entries[later]
        super().write_entry(entries, entry)


@register_store_fault("journal.append.recorded", check="sequence")
class OverwritesByOrdinalPrefix(Journal):
    def write_entry(self, entries, entry):
        for number in [n for n in entries if str(n).startswith(str(get_ordinal(entry)))]:
            del entries[number]
        super().write_entry(entries, entry)


@register_store_fault("journal.append.recorded", check="timelines")
class SweepsEntriesWithTheirClaim(Journal):
    def grant_claim(self, key, caller):
        if key in self.claims and self.get_holder(key) is None:
            self.runs.pop(key, None)
        return super().grant_claim(key, caller)


@register_store_fault("journal.append.overwrites", field_row=11)
class InsertsOrIgnores(SqliteJournal):
    insert = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)"


@register_store_fault("journal.append.overwrites")
class KeyedByTheWholeCallKey(Journal):
    def write_entry(self, entries, entry):
        entries[get_ordinal(entry), entry["callKey"]] = entry


@register_store_fault("journal.append.other-scope")
class LastAppenderOwnsTheRun(Journal):
    def append(self, run_id, scope, entry):
        for key in [key for key, entries in self.runs.items() if key[0] == run_id and entries]:
            self.runs[run_id, scope] = self.runs.pop(key)
        super().append(run_id, scope, entry)


@register_store_fault("journal.load.unknown-empty")
class RaisesOnAMissingFile(FileJournal):
    def load(self, run_id, scope):
        self.get_path(run_id, scope).stat()
        return super().load(run_id, scope)


@register_store_fault("journal.load.scope-isolated", field_row=19)
class LoadsAnyScope(FileJournal):
    def get_path(self, run_id, scope):
        return super().get_path(run_id, "")


@register_store_fault("journal.load.ascending", field_row=26)
class OrdinalIsText(SqliteJournal):
    number_type = "TEXT"


@register_store_fault("journal.load.ascending")
class LoadsInOrderOfArrival(SqliteJournal):
    select = "SELECT body FROM entries WHERE run = ? AND scope = ? ORDER BY rowid"


@register_store_fault("journal.oversize.skipped")
class CountsCharacters(Journal):
    def is_oversize(self, entry):
        return len(json.dumps(entry["result"], ensure_ascii=False)) > self.size_limit


@register_store_fault("journal.oversize.skipped")
class WritesItsOwnTombstone(Journal):
    def append(self, run_id, scope, entry):
        if self.is_oversize(entry) and get_ordinal(entry) not in self.get_entries(run_id, scope):
            entry = entry | {"result": {"status": "failed", "errorCode": "too_big"}}
        super().append(run_id, scope, entry)


@register_store_fault("journal.oversize.skipped")
class MeasuresEachFieldAlone(Journal):
    def is_oversize(self, entry):
        return max(map(get_json_size, entry["result"].values())) > self.size_limit


@register_store_fault("journal.oversize.keeps-earlier")
class DeletesBeforeMeasuring(Journal):
    def append(self, run_id, scope, entry):
        self.get_entries(run_id, scope).pop(get_ordinal(entry), None)
        super().append(run_id, scope, entry)


@register_store_fault("journal.oversize.under-cap-kept")
class CountsTheEntryBeforeToo(Journal):
    def write_entry(self, entries, entry):
        if get_json_size([entries.get(get_ordinal(entry) - 1), entry]) <= self.size_limit:
            super().write_entry(entries, entry)


@register_store_fault("journal.locator.type")
class LocatorIsAPath(FileJournal):
    def locator(self, run_id, scope):
        return self.get_path(run_id, scope)


@register_store_fault("journal.call.result-type")
class LoadsJsonText(Journal):
    def copy_out(self, entry):
        return json.dumps(entry)


@register_store_fault("journal.call.no-unnamed-error")
class SortsADictAfterTheSecondEntry(Journal):
    async def append(self, run_id, scope, entry):
        await asyncio.sleep(0)
        if self.get_entries(run_id, scope) and get_ordinal(entry) not in self.get_entries(
            run_id, scope
        ):
            self.runs.sort()
        super().append(run_id, scope, entry)


@register_store_fault("journal.call.returns", timeout=0.5)
class RefusalKeepsTheLock(Journal):
    def __init__(self, clock, claim_ttl_ms, max_result_bytes):
        super().__init__(clock, claim_ttl_ms, max_result_bytes)
        self.lock = asyncio.Lock()

    async def resume_claim(self, *, source_run_id, new_run_id, scope):
        await self.lock.acquire()
        verdict = super().resume_claim(
            source_run_id=source_run_id, new_run_id=new_run_id, scope=scope
        )
        if verdict["granted"]:
            self.lock.release()
        return verdict


@register_store_fault("journal.ids.accepted")
class HoldsScopesToTheRuleForIds(Journal):
    def make_run_key(self, run_id, scope):
        if not re.fullmatch(r"[\w-]+", scope):
            raise ValueError(f"bad scope {scope!r}")
        return run_id, scope


@register_store_fault("journal.ids.distinct", field_row=21)
class IgnoresCase(SqliteJournal):
    name_type = "TEXT COLLATE NOCASE"


@register_store_fault("journal.ids.distinct")
class SanitisesFileNames(FileJournal):
    def get_path(self, run_id, scope):
        return super().get_path(re.sub(r"[^\w-]", "_", run_id), re.sub(r"[^\w-]", "_", scope))


@register_store_fault("journal.payload.round-trip")
class SplitsOnEveryLineBreak(FileJournal):
    def encode(self, entry):
        return json.dumps(entry, ensure_ascii=False)

    def split_lines(self, text):
        return text.splitlines()


@register_store_fault("journal.payload.nul-and-surrogates", field_row=22)
class BindsRawText(SqliteJournal):
    def encode(self, record):
        return json.dumps(record, ensure_ascii=False)


@register_store_fault("journal.payload.unknown-fields")
class KeepsDeclaredFieldsOnly(Journal):
    declared = ("taskId", "sessionId", "status", "result", "structuredOutput", "errorCode", "stats")

    def copy_in(self, entry):
        result = {key: value for key, value in entry["result"].items() if key in self.declared}
        return super().copy_in(entry | {"result": result})


@register_store_fault("journal.payload.optional-none")
class MeasuresTextThatIsNone(Journal):
    def is_oversize(self, entry):
        return len(entry["result"].get("result", "")) > self.size_limit or super().is_oversize(
            entry
        )


@register_store_fault("journal.alias.arguments", field_row=18)
class CopiesOneLevelIn(Journal):
    def copy_in(self, entry):
        return dict(entry)


@register_store_fault("journal.alias.results", field_row=18)
class CopiesOneLevelOut(Journal):
    def copy_out(self, entry):
        return dict(entry)


@register_store_fault("journal.volume.large-values", field_row=24)
class ColumnCutsAt64KiB(SqliteJournal):
    insert = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, substr(?, 1, 65535))"


@register_store_fault("journal.volume.many-rows")
class LoadsOnePage(SqliteJournal):
    select = f"{SqliteJournal.select} LIMIT 1000"


@register_store_fault("journal.shared.visible", field_row=13)
class CommitsOnlyOnClose(SqliteJournal):
    lock_timeout_s = 0

    def append(self, run_id, scope, entry):
        if not self.db.in_transaction:
            self.db.execute("BEGIN")
        super().append(run_id, scope, entry)

    def open_transaction(self):
        self.db.commit()
        return super().open_transaction()

    def close(self):
        self.db.commit()
        super().close()


@register_store_fault("journal.shared.reopen")
class ForgetsClaimsOnClose(SqliteJournal):
    def close(self):
        self.execute_update("DELETE FROM claims")
        super().close()
