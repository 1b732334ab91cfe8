"""The error that the runtime raises when it refuses an operation."""

import attrs


@attrs.define
class RunError(Exception):
    """Callers branch on `code`."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message
