"""File-backed journal stores that fail under concurrent threads, processes or crashes."""

import json
import os
from datetime import datetime, timedelta

from tests.subjects.baseline.common import sort_entries
from tests.subjects.baseline.files import FlockJournal, LinkJournal
from tests.subjects.faulty.generic.directories import (
    PROCESS_LOCK,
    CheckThenCreateDirectory,
    HashNamedDirectory,
)
from tests.support.faults import register_store_fault


@register_store_fault("journal.claim.atomic", field_row=3)
class EmptyClaimTakenForDead(LinkJournal):
    def create_claim_file(self, file, claim):
        try:
            with file.open("x") as stream:
                json.dump(claim, stream)
        except FileExistsError:
            return False
        return True


@register_store_fault("journal.claim.atomic")
class RenameOverwritesAClaim(LinkJournal):
    def create_claim_file(self, file, claim):
        if file.exists():
            return False
        self.claims.write(file, json.dumps(claim))
        return True


@register_store_fault("journal.append.concurrent")
class LogRewrittenWithoutALock(FlockJournal):
    def append(self, run_id, scope, entry):
        if not self._is_oversize(entry):
            entries = sort_entries([*self.read_entries((scope, run_id)), entry])
            self.claims.write(
                self.get_log_path((scope, run_id)), "\n".join(map(json.dumps, entries))
            )


@register_store_fault("journal.shared.open-race", field_row=31)
class FolderCheckedThenMade(FlockJournal):
    directory_class = CheckThenCreateDirectory


@register_store_fault("journal.process.atomic")
class JournalWithAThreadLock(FlockJournal):
    def acquire_lock(self):
        return PROCESS_LOCK


@register_store_fault("journal.process.visible")
class ClaimFileNamedByHash(FlockJournal):
    directory_class = HashNamedDirectory


@register_store_fault("journal.process.visible")
class DeadlineInLocalTime(FlockJournal):
    def __init__(self, path, clock, claim_ttl_ms, max_result_bytes):
        def get_local_time_ms():
            naive = datetime.fromtimestamp(clock() / 1000)
            return (naive - datetime(1970, 1, 1)) // timedelta(milliseconds=1)

        super().__init__(path, get_local_time_ms, claim_ttl_ms, max_result_bytes)


@register_store_fault("journal.crash.later-calls-work", check="crashes", field_row=14)
class TornLineSwallowsTheNext(FlockJournal):
    def add_entry(self, key, entry):
        with self.get_log_path(key).open("a") as log:
            log.write(json.dumps(entry) + "\n")


@register_store_fault("journal.crash.rows-whole", check="crashes")
class TornLineBreaksTheLoad(FlockJournal):
    def parse_line(self, line):
        return json.loads(line)


@register_store_fault("journal.crash.rows-whole", check="crashes", field_row=15)
class LogTruncatedThenRewritten(FlockJournal):
    def add_entry(self, key, entry):
        lines = [*self.read_lines(key), json.dumps(entry)]
        self.get_log_path(key).write_text("\n".join(lines))


@register_store_fault("journal.crash.claim-expires")
class HalfWrittenClaimNeverExpires(EmptyClaimTakenForDead):
    """Treats an empty claim file as a claim in progress, and never expires it."""

    def read_claim(self, file):
        return json.loads(file.read_text() or '{"holder": null, "until": 1e99}')


@register_store_fault("journal.claim.atomic", check="deep-schedules")
class ContendersShareATemporaryFile(LinkJournal):
    """One links the claim that the other has just written, and both take it for their own."""

    def create_claim_file(self, file, claim):
        shared_path = file.with_name(f"{file.name}.next")
        self.claims.write(shared_path, json.dumps(claim))
        try:
            os.link(shared_path, file)
        except FileExistsError:
            return False
        return True
