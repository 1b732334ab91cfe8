"""Errors that more than one store raises."""


class StoreError(Exception):
    """Callers branch on `code`, never on the class, so a store need not import this."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class UnknownFormatError(Exception):
    """The stored data has a format version that this release cannot read. It is not modified."""

    @classmethod
    def at(cls, place: object, *, found: object, supported: int) -> UnknownFormatError:
        return cls(
            f"{place} holds data of format {found!r}, but this release of pytest-sema reads "
            f"only format {supported}. Open it with the release that wrote it, or use empty "
            "storage."
        )


class DamagedDataError(ValueError):
    """Stored data is not what the store wrote. It is never read as absent, and is not modified."""

    @classmethod
    def at(cls, location: object, reason: object) -> DamagedDataError:
        return cls(f"{location} is damaged: {reason}")
