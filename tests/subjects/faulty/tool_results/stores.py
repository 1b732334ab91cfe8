"""Tool-result stores that do not keep the first text."""

from tests.subjects.baseline.rows import FileRows, ToolResults
from tests.support.faults import register_store_fault


@register_store_fault("tool_results.put.stored")
class ReadingConsumesTheText(ToolResults):
    def get(self, ref):
        text = super().get(ref)
        self.rows.pop(self.make_key(ref), None)
        return text


@register_store_fault("tool_results.put.write-once")
class LastPutWins(ToolResults):
    def put(self, ref, text):
        self.write(self.make_key(ref), text)


@register_store_fault("tool_results.put.write-once")
class AppendsASecondText(ToolResults):
    def put(self, ref, text):
        self.write(self.make_key(ref), (self.get(ref) or "") + text)


@register_store_fault("tool_results.put.repeat-is-quiet")
class RaisesOnASecondPut(ToolResults):
    def put(self, ref, text):
        if not self.create(self.make_key(ref), text):
            raise FileExistsError(ref)


@register_store_fault("tool_results.put.repeat-is-quiet")
class RaisesOnADifferentText(ToolResults):
    def put(self, ref, text):
        super().put(ref, text)
        if self.get(ref) != text:
            raise ValueError(f"{ref} holds another text")


@register_store_fault("tool_results.put.empty-text", field_row=25)
class ReadsEmptyAsMissing(ToolResults):
    def get(self, ref):
        return super().get(ref) or None


@register_store_fault("tool_results.put.empty-text", field_row=25)
class OverwritesAnEmptyText(ToolResults):
    def put(self, ref, text):
        with self.acquire_lock():
            if not self.get(ref):
                self.write(self.make_key(ref), text)


@register_store_fault("tool_results.get.unknown-none")
class ReadsMissingAsEmpty(ToolResults):
    def get(self, ref):
        return super().get(ref) or ""


@register_store_fault("tool_results.race.whole-reads", field_row=3)
class CreatesTheFileAndThenFillsIt(FileRows, ToolResults):
    def put(self, ref, text):
        try:
            with self.get_path(self.make_key(ref)).open("xb") as file:
                file.write(text.encode("utf-8", "surrogatepass"))
        except FileExistsError:
            return

    def get(self, ref):
        with self.acquire_lock():
            file = self.get_path(self.make_key(ref))
            return file.read_bytes().decode("utf-8", "surrogatepass") if file.exists() else None


@register_store_fault("tool_results.race.whole-reads", check="schedules")
class ReadReinsertsTheRow(ToolResults):
    """An LRU order. A concurrent `put` is excluded, but a concurrent `get` misses the row."""

    def get(self, ref):
        key = self.make_key(ref)
        if key not in self.rows:
            return None
        with self.acquire_lock():
            text = self.rows.pop(key)
            self.rows[key] = text
        return self.decode(text)
