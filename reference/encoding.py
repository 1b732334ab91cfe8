"""The JSON encoding that stores write and measure."""

import json


def compact_json(value: object) -> str:
    """Serialize `value` with NUL and lone surrogates escaped, so any text column accepts it."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return _encode_utf8(text).decode()


def get_utf8_size(text: str) -> int:
    """Return the size in bytes. A lone surrogate counts as its six-byte JSON escape."""
    return len(_encode_utf8(text))


def _encode_utf8(text: str) -> bytes:
    # For a surrogate, `backslashreplace` produces the same escape as JSON.
    return text.encode("utf-8", "backslashreplace")
