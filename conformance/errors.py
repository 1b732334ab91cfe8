"""Errors that prevent a verdict on a store."""


class UnusableError(Exception):
    """A store could not be loaded or built, or the configuration is invalid.

    The message names the cause and the fix. It is never a verdict on the store.
    """


class UnreachableError(UnusableError):
    """The store could not be built or called. A server or a setting may be missing."""


class BackendError(UnreachableError):
    """The store's backend or the machine failed independently: an outage, or a full disk."""


class InternalError(Exception):
    """A bug in the kit, from code that ran inside a store's call. It is never a verdict."""
