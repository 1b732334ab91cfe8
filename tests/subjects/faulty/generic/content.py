"""Mixins with faults in calls, identifiers and payloads."""

import copy
import json
import struct
import threading
import unicodedata

from tests.subjects.baseline.rows import Agents, MemoryRows
from tests.subjects.faulty.generic.mixins import RECORD_KINDS, map_leaves, register_mixin_fault


@register_mixin_fault("call.result-type")
class ReturningBytes(MemoryRows):
    def get(self, *key):
        value = super().get(*key)
        return None if value is None else json.dumps(value).encode()


@register_mixin_fault("call.no-unnamed-error")
class RaisingOnARepeatedRead(MemoryRows):
    """It closes a cursor that it then reuses."""

    def __init__(self):
        super().__init__()
        self.read_keys = set()

    def get(self, *key):
        value = super().get(*key)
        if value is not None and key in self.read_keys:
            raise RuntimeError("cannot operate on a closed cursor")
        if value is not None:
            self.read_keys.add(key)
        return value


@register_mixin_fault("call.returns", timeout=0.3)
class WaitingForAMissingRow(MemoryRows):
    def get(self, *key):
        if super().get(*key) is None:
            threading.Event().wait(3)
        return super().get(*key)


@register_mixin_fault("get.unknown-none")
class RaisingOnAMissingRow(MemoryRows):
    def get(self, *key):
        if (value := super().get(*key)) is None:
            raise KeyError(key)
        return value


@register_mixin_fault("put.create-once", RECORD_KINDS)
class IgnoringASecondPut(MemoryRows):
    def create(self, key, value):
        super().create(key, value)
        return True


@register_mixin_fault("put.create-once", RECORD_KINDS)
class WritingBeforeItRefuses(MemoryRows):
    def create(self, key, value):
        if not (created := super().create(key, value)):
            self.write(key, value)
        return created


@register_mixin_fault("put.create-once", RECORD_KINDS, field_row=9)
class LeakingTheDriversError(MemoryRows):
    def create(self, key, value):
        if not super().create(key, value):
            raise RuntimeError("UNIQUE constraint failed")
        return True


@register_mixin_fault("ids.accepted")
class WithShortKeys(MemoryRows):
    def make_key(self, *names):
        if max(map(len, names)) > 36:
            raise ValueError("value too long for type character varying(36)")
        return super().make_key(*names)


@register_mixin_fault("ids.distinct", field_row=21)
class FoldingCase(MemoryRows):
    def make_key(self, *names):
        return super().make_key(*(name.lower() for name in names))


@register_mixin_fault("ids.distinct", field_row=21)
class IgnoringTrailingSpaces(MemoryRows):
    def make_key(self, *names):
        return super().make_key(*(name.rstrip(" ") for name in names))


@register_mixin_fault("ids.distinct", [Agents], field_row=20)
class JoiningNamesWithAColon(MemoryRows):
    def make_key(self, *names):
        return ":".join(names)


@register_mixin_fault("ids.distinct", RECORD_KINDS)
class MatchingScopesByPrefix(MemoryRows):
    def filter_scope(self, records, scope):
        return [record for record in records if record["scope"].startswith(scope)]


class ChangingText(MemoryRows):
    """Transforms the strings of a payload, and leaves identifiers unchanged."""

    def encode(self, value):
        def transform(leaf):
            return self.transform_text(leaf) if isinstance(leaf, str) else leaf

        if isinstance(value, str):
            return json.dumps(transform(value))
        names = {key: value[key] for key in ("token", "handle", "scope") if key in value}
        return json.dumps(map_leaves(value, transform) | names)


@register_mixin_fault("payload.round-trip")
class TranslatingNewlines(ChangingText):
    def transform_text(self, text):
        return text.replace("\r\n", "\n")


@register_mixin_fault("payload.round-trip")
class NormalisingText(ChangingText):
    def transform_text(self, text):
        return unicodedata.normalize("NFC", text)


@register_mixin_fault("payload.round-trip", RECORD_KINDS)
class StoringBooleansAsNumbers(MemoryRows):
    def encode(self, value):
        return json.dumps(map_leaves(value, lambda x: int(x) if isinstance(x, bool) else x))


@register_mixin_fault("payload.nul-and-surrogates", field_row=22)
class DroppingNul(ChangingText):
    def transform_text(self, text):
        return text.replace("\x00", "")


@register_mixin_fault("payload.nul-and-surrogates", field_row=22)
class EncodingStrictly(MemoryRows):
    def encode(self, value):
        return json.dumps(value, ensure_ascii=False).encode()


@register_mixin_fault("volume.large-values", field_row=24)
class CuttingAt64KiB(ChangingText):
    def transform_text(self, text):
        return text[:65_535]


@register_mixin_fault("volume.large-values", field_row=26)
class SortingChunksAsText(ChangingText):
    def transform_text(self, text):
        numbers = sorted(range(len(text) // 8192 + 1), key=str)
        return "".join(text[number * 8192 :][:8192] for number in numbers)


@register_mixin_fault("volume.many-rows")
class EvictingPastAThousandRows(MemoryRows):
    def write(self, key, value):
        super().write(key, value)
        if len(self.rows) > 1000:
            self.remove(next(iter(self.rows)))


@register_mixin_fault("volume.many-rows", RECORD_KINDS)
class ListingOnePage(MemoryRows):
    def scan(self):
        return super().scan()[:1000]


@register_mixin_fault("payload.unknown-fields", RECORD_KINDS)
class KeepingOnlyKnownColumns(MemoryRows):
    columns = frozenset(
        "token handle scope sessionId status createdAt updatedAt endedAt state decision rev seq "  # noqa: SIM905
        "writerId writerEpoch checkpointToken parkClaimId stoppedBy error result name".split()
    )

    def encode(self, value):
        return json.dumps({key: item for key, item in value.items() if key in self.columns})


@register_mixin_fault("payload.optional-none", RECORD_KINDS)
class StoringNoneAsText(MemoryRows):
    def encode(self, value):
        return json.dumps({key: "None" if item is None else item for key, item in value.items()})


@register_mixin_fault("numbers.exact", RECORD_KINDS, field_row=23)
class WithSinglePrecisionTimes(MemoryRows):
    def encode(self, value):
        (rounded_time,) = struct.unpack("f", struct.pack("f", value["createdAt"]))
        return json.dumps(value | {"createdAt": int(rounded_time)})


@register_mixin_fault("numbers.zero-is-a-value", RECORD_KINDS, field_row=25)
class StampingAZeroTime(MemoryRows):
    def encode(self, value):
        return json.dumps(value | {"createdAt": value["createdAt"] or 1_700_000_000_000})


@register_mixin_fault("alias.arguments", RECORD_KINDS, field_row=18)
class CopyingArgumentsShallowly(MemoryRows):
    encode = staticmethod(copy.copy)
    decode = staticmethod(copy.deepcopy)


@register_mixin_fault("alias.results", RECORD_KINDS, field_row=18)
class CopyingResultsShallowly(MemoryRows):
    encode = staticmethod(copy.deepcopy)
    decode = staticmethod(copy.copy)


@register_mixin_fault("alias.results", RECORD_KINDS, field_row=18)
class ListingItsOwnRecords(MemoryRows):
    encode = decode = staticmethod(copy.deepcopy)

    def scan(self):
        return list(self.rows.values())


@register_mixin_fault("list.scope-isolated", RECORD_KINDS, field_row=19)
class ListingEveryScope(MemoryRows):
    def list_by_scope(self, scope):
        list_scope = super().list_by_scope
        scopes = dict.fromkeys(record["scope"] for record in self.scan())
        return [record for other_scope in scopes for record in list_scope(other_scope)]


@register_mixin_fault("list.complete", RECORD_KINDS)
class IndexedByCreationTime(MemoryRows):
    """Rows that were created in the same millisecond share one index entry."""

    def scan(self):
        return list({(row["scope"], row["createdAt"]): row for row in super().scan()}.values())
