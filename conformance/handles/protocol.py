"""Framing for the protocol of `docs/protocol.md`: one JSON object per line."""

import json
from typing import Any

PROTOCOL_VERSION = 1
MAX_LINE_BYTES = 256 * 1024 * 1024
# The feature of a child that runs the kit's own interpreter, so that its stacks can be read.
PYTHON_STACKS = "python-stacks"

type Message = dict[str, Any]


def encode(message: Message) -> bytes:
    """The output is ASCII, so NUL and lone surrogates are escaped."""
    return json.dumps(message, default=repr, skipkeys=True).encode() + b"\n"
