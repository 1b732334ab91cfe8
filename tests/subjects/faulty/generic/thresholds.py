"""Stores with faults that need both a size and a class of character."""

import json
import re

from tests.subjects.baseline.rows import Agents, Checkpoints, MemoryRows, ToolResults
from tests.subjects.baseline.sequential import Journal, Runs, get_json_size
from tests.subjects.faulty.generic.mixins import map_leaves, register_mixin_fault
from tests.support.faults import register_store_fault


def split_chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def decode_each_chunk(value, size):
    data = json.dumps(value, ensure_ascii=False).encode()
    return "".join(chunk.decode(errors="replace") for chunk in split_chunks(data, size))


@register_mixin_fault("volume.large-values")
class DecodingEach64KiBChunk(MemoryRows):
    def encode(self, value):
        return decode_each_chunk(value, 65_536)


@register_mixin_fault("volume.large-values", [ToolResults])
class SplittingASurrogatePair(MemoryRows):
    def encode(self, value):
        chunks = split_chunks(value.encode("utf-16-le"), 2 * 65_536)
        return json.dumps("".join(chunk.decode("utf-16-le", "replace") for chunk in chunks))


@register_mixin_fault("volume.large-values", [ToolResults])
class DroppingAFullLastChunk(MemoryRows):
    def encode(self, value):
        return json.dumps(value[:-32_768] if len(value) % 32_768 == 0 else value)


@register_mixin_fault("volume.large-values", [Checkpoints])
class InliningByCharacterCount(MemoryRows):
    """Text of up to 4,096 characters goes into a column of 4,096 bytes."""

    def encode(self, value):
        def truncate(leaf):
            is_inline = isinstance(leaf, str) and len(leaf) <= 4096
            return leaf.encode()[:4096].decode(errors="ignore") if is_inline else leaf

        return json.dumps(map_leaves(value, truncate))


@register_mixin_fault("volume.large-values", [Agents])
class SplittingAnEscape(MemoryRows):
    """It drops a control character whose escape spans two 32 KiB chunks."""

    def encode(self, value):
        def drop_if_split(escape):
            is_split = escape.start() // 32_768 != (escape.end() - 1) // 32_768
            return "" if is_split else escape[0]

        return re.sub(r"\\u00[01].", drop_if_split, json.dumps(value))


@register_store_fault("runs.volume.large-values")
class DecodingChunksOnUpdate(Runs):
    def build_next_row(self, current, run):
        return json.loads(decode_each_chunk(super().build_next_row(current, run), 65_536))


@register_store_fault("journal.oversize.under-cap-kept")
class CountingAsciiEscapes(Journal):
    def is_oversize(self, entry):
        return len(json.dumps(entry["result"])) > self.size_limit


@register_store_fault("journal.oversize.under-cap-kept")
class CountingADoubleEncoding(Journal):
    def is_oversize(self, entry):
        return get_json_size(json.dumps(entry["result"], ensure_ascii=False)) > self.size_limit


@register_store_fault("journal.oversize.skipped")
class CountingUnescapedText(Journal):
    def is_oversize(self, entry):
        return sum(len(str(value).encode()) for value in entry["result"].values()) > self.size_limit
