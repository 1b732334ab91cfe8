"""Access control: a caller sees an agent in its scope whose owner, parent or root it matches."""

from collections.abc import Mapping
from typing import Any

import attrs

type Audience = tuple[str, str, str]
"""(scope, "owner" or "session", id). A caller sees a row if the two share an audience."""


@attrs.frozen
class Access:
    """The caller: the task that it runs in, the session that it runs in, or both."""

    scope: str
    owner: str | None = None
    session_id: str | None = None

    @property
    def audiences(self) -> list[Audience]:
        return _build_audiences(self.scope, self.owner, self.session_id)


def get_root_session(row: Mapping[str, Any]) -> str | None:
    """Return the root session. A direct child may omit it, since it equals its parent."""
    return row.get("rootSessionId") or row.get("parentSessionId")


def get_audiences(row: Mapping[str, Any]) -> list[Audience]:
    sessions = row.get("parentSessionId"), get_root_session(row)
    return _build_audiences(row["scope"], row.get("owner"), *sessions)


def can_access(row: Mapping[str, Any], access: Access) -> bool:
    return any(audience in access.audiences for audience in get_audiences(row))


def _build_audiences(scope: str, owner: str | None, *sessions: str | None) -> list[Audience]:
    identities = [("owner", owner), *(("session", session) for session in dict.fromkeys(sessions))]
    return [(scope, kind, identity) for kind, identity in identities if identity]
