"""JSON values that stores commonly corrupt."""

from typing import Any

from hypothesis import strategies as st

MAX_SAFE_INTEGER = 2**53


def _build_nested(depth: int) -> Any:
    value: Any = 1
    for level in range(depth):
        value = [value] if level % 2 else {"k": value}
    return value


EDGE_CASE_TEXTS: tuple[str, ...] = (
    "",
    " padded ",
    "two\nlines\n",
    "dos\r\nand mac\r",
    "\u2028\u2029\x85\x0b\x0c\x1c",
    "\x01\x02\x1a\x1b\x1f\x7f\t",
    'it\'s "quoted"',
    "back\\slash\\",
    # This string and the next are escapes that a store may substitute for NUL or a surrogate.
    "\\u0000 \\ud83d \\n \\0 \\x00 %00 &#0; <NUL>",
    "\ufeff\ufffd\ufffe\uffff\u2400\ufdd0\ue000\ue001\uf8ff\U000f0000\U0010fffd",
    "%s %(a)s ? $1 :a {a} ,|;",
    "\u00e9 e\u0301 \u4e2d \u05d0",
    "\U0001f600\U0010ffff",
    "null",
    "true",
    "007",
    "1e3",
    "NaN",
    '{"a":[]}',
    "2024-02-29T12:00:00Z",
    "<a>&amp;</a>",
    "w" * 260,
)

# A high surrogate never directly precedes a low one: JSON would join the two.
NUL_AND_SURROGATE_TEXT: tuple[str, ...] = ("a\x00b", "\x00", "\ud83d", "a\udc00b", "\udfff\ud800")

EDGE_CASE_VALUES: tuple[Any, ...] = (
    *EDGE_CASE_TEXTS,
    [None, True, False, 0, 1, -1],
    [2**31, -(2**31) - 1, MAX_SAFE_INTEGER - 1, MAX_SAFE_INTEGER, -MAX_SAFE_INTEGER],
    [0.1, -0.5, 0.1 + 0.2, 1e-7, 1e21, 123456789012345.67],
    [5e-324, 1.7976931348623157e308],
    None,
    False,
    True,
    0,
    [],
    {},
    [[], {}, [[]], [{}], ""],
    [3, 1, 2, 1],
    list(range(12)),
    {"null": None, "list": [], "object": {}, "zero": 0, "no": False, "text": ""},
    {"": 1, " ": 2, "a.b": 3, "a": {"b": 4}, "A": 5, "\u00e9": 6, "e\u0301": 7, "a\nb": 8},
    {"$ref": 1, "$date": 2, "_id": 3, "__proto__": {"a": 4}, "__class__": 5, "constructor": 6},
    {"toJSON": 1, "length": 1, "then": 1},
    {"1": "a", "2": "b", "01": "c"},
    {"id": "other", "scope": "other", "rev": 9, "status": "running", "callKey": "9:z"},
    {"w" * 260: 1},
    {"snake_case": 1, "snakeCase": 2},
    # With the record around it, this reaches the limit of 20 levels.
    _build_nested(17),
)


def texts(*, nul_and_surrogates: bool = False) -> st.SearchStrategy[str]:
    """Payload strings. NUL and lone surrogates have a clause of their own, so they are opt-in."""
    # Avoid `st.text`, which takes a second to build its Unicode table in each new directory.
    code_points = st.integers(1, 0x7F) | st.integers(0x80, 0xD7FF) | st.integers(0xE000, 0x10FFFF)
    any_text = st.lists(code_points.map(chr), max_size=12).map("".join)
    known = EDGE_CASE_TEXTS + (NUL_AND_SURROGATE_TEXT if nul_and_surrogates else ())
    return any_text | st.sampled_from(known)


def json_values(*, nul_and_surrogates: bool = False) -> st.SearchStrategy[Any]:
    """Small JSON values within the contract's limits."""
    text = texts(nul_and_surrogates=nul_and_surrogates)
    leaves = st.one_of(
        st.none(),
        st.booleans(),
        st.integers(-MAX_SAFE_INTEGER, MAX_SAFE_INTEGER),
        st.floats(allow_nan=False, allow_infinity=False),
        text,
    )

    def containers(inner: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        return st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3)

    return st.one_of(leaves, containers(leaves), containers(containers(leaves)))
