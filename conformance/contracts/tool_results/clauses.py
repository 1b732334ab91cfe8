"""The clauses of a ToolResultStore, and the step builders that their examples use."""

from pytest_sema.conformance.contract import Clause
from pytest_sema.conformance.contracts.common import RACE
from pytest_sema.conformance.program import Step, step
from pytest_sema.reference.tool_results import InMemoryToolResultStore


def put(text: str = "first", ref: str = "a") -> Step:
    return step("put", ref=ref, text=text)


def get(ref: str = "a") -> Step:
    return step("get", ref=ref)


STORED = Clause(
    "tool_results.put.stored",
    "derived",
    "A text is read back as it was put, any number of times.",
    [put(), get(), put("other", "b"), get(), get("b")],
    rationale="A truncated result gives the model only a ref, which it may read more than once.",
    implemented_by=InMemoryToolResultStore.get,
)
UNKNOWN_NONE = Clause(
    "tool_results.get.unknown-none",
    "derived",
    "An unknown ref reads as None.",
    [get(), put(ref="b"), get(), put(), get()],
    rationale="A model can send a ref that does not exist, and that must not look like an outage.",
    implemented_by=InMemoryToolResultStore.get,
)
WRITE_ONCE = Clause(
    "tool_results.put.write-once",
    "stated",
    "A second put of a ref changes nothing.",
    [put(), put("second"), get(), put("f"), get(), put("firstly"), get(), put(), get()],
    rationale="A ref that has been shown to the model must always resolve to the same text.",
    implemented_by=InMemoryToolResultStore.put,
)
REPEAT_IS_NO_ERROR = Clause(
    "tool_results.put.repeat-is-quiet",
    "derived",
    "A second put of a ref does not raise, whether or not its text is the same.",
    [put(), put(), put("second")],
    rationale="Polls from any replica spill the same result again, and an error would mark a "
    "successful spill as failed.",
    implemented_by=InMemoryToolResultStore.put,
)
EMPTY_TEXT = Clause(
    "tool_results.put.empty-text",
    "derived",
    "The empty text is a text: it is stored, is not read as None, and is written once.",
    [put(""), get(), put("second"), get(), put(ref="b"), put("", "b"), get("b")],
    depends_on_payload=True,
    rationale="A tool that printed nothing must not look like a result that was lost.",
    implemented_by=InMemoryToolResultStore.put,
)
PUT_ATOMIC = Clause(
    "tool_results.put.atomic",
    "derived",
    "Of overlapping puts of one ref exactly one whole text survives, and no other is read.",
    rationale="Replicas spill concurrently, and a reader must never see a mixed or changing text.",
    implemented_by=InMemoryToolResultStore.put,
    **RACE,
)
