"""Ids and scopes that collide in a store with lossy key handling.

Independent random strings almost never collide, so names are generated in families: pairs that
differ only in what a collation, a sanitiser, a pattern match or a joined key discards.
"""

import re
import string

import attrs
from hypothesis import strategies as st

NAME_LIMIT = 64
_ORDINARY_ID = re.compile(rf"[A-Za-z0-9_-]{{1,{NAME_LIMIT}}}")


def is_ordinary_id(text: str) -> bool:
    """Whether every store must accept this id. On any other it may raise."""
    return _ORDINARY_ID.fullmatch(text) is not None


def is_ordinary_scope(text: str) -> bool:
    """Whether every store must accept this scope. On any other it may raise."""
    return text.isprintable() and 0 < len(text.encode()) <= NAME_LIMIT


@attrs.frozen
class IdFamily:
    """Two ids and two scopes. All four pairings of them are different keys."""

    name: str
    ids: tuple[str, str]
    scopes: tuple[str, str]

    def reversed(self) -> IdFamily:
        return IdFamily(self.name, self.ids[::-1], self.scopes[::-1])


# `@` is replaced by the family's stem. No name escapes a directory that it is joined to.
_COLLIDING_PAIRS = {
    "case": ("@a", "@A"),
    "prefix": ("@", "@b"),
    "suffix": ("b@", "@"),
    "dash and underscore": ("@-b", "@_b"),
    "dropped dash": ("-@", "@"),
    "trailing underscore": ("@_", "@"),
    "LIKE underscore": ("@_", "@b"),
    "LIKE percent": ("@%", "@b"),
    "glob star": ("@*", "@b"),
    "glob question mark": ("@?", "@b"),
    "glob class": ("@[b]", "@b"),
    "regex dot": ("@.", "@b"),
    "accent": ("@e", "@\u00e9"),
    "normal form": ("@\u00e9", "@e\u0301"),
    "full width": ("@a", "@\uff41"),
    "sharp s": ("@ss", "@\u00df"),
    "astral": ("@\U0001f600", "@\U0001f601"),
    "other script": ("@\u4e00", "@\u4e8c"),
    "trailing space": ("@", "@ "),
    "leading space": ("@", " @"),
    "inner space": ("@ b", "@_b"),
    "trailing newline": ("@", "@\n"),
    "sanitised slash": ("@/b", "@_b"),
    "sanitised colon": ("@:b", "@-b"),
    "sanitised dot": ("@.b", "@_b"),
    "percent escape": ("@/b", "@%2Fb"),
    "plus": ("@+b", "@ b"),
    "dot segments": ("x/../@", "@"),
    "trailing slash": ("@/", "@"),
    "base name": ("x/@", "y/@"),
    "file suffix": ("@.json", "@"),
    "extension": ("@.a", "@.b"),
    "backslash": ("@\\b", "@b"),
    "quotes": ("@'b", '@"b'),
    "braces": ("@{b}", "@b"),
    "hidden file": (".@", "@"),
    "temporary file": ("@.tmp", "@"),
    "lock file": ("@", "@.lock"),
    "same CRC-32": ("@plumless", "@buckeroo"),
}
_LOOK_ALIKES = [
    ("7", "007"),
    ("1e3", "1000"),
    ("0", "-0"),
    ("null", "None"),
    ("true", "1"),
    ("*", "default"),
]
_SEPARATORS = (":", "/", "-", "_", ".", "|", "#", ",", " ", "::", "__", "--", "")


def build_id_families(stem: str = "k") -> list[IdFamily]:
    """Return every family. No two share a name, so all can be written to one store."""
    families = [IdFamily("look-alike", pair, pair) for pair in _LOOK_ALIKES]

    def add_family(name: str, ids: tuple[str, str], scopes: tuple[str, str]) -> None:
        family_stem = f"{stem}{len(families):02}"
        a, b, s, t = (text.replace("@", family_stem) for text in (*ids, *scopes))
        families.append(IdFamily(name, (a, b), (s, t)))

    for name, pair in _COLLIDING_PAIRS.items():
        add_family(name, pair, pair)
    max_padding = NAME_LIMIT - len(stem) - 3
    for name, padding in [
        ("longest", "x" * max_padding),
        ("longest in capitals", "X" * max_padding),
        ("longest in two-byte letters", "\u00e9" * (max_padding // 2)),
        ("past the limit", "x" * 260),
    ]:
        pair = (f"@{padding}1", f"@{padding}2")
        add_family(name, pair, pair)
    for separator in _SEPARATORS:
        left, right = ("@a", f"@a{separator}@b"), (f"@b{separator}@c", "@c")
        add_family(f"scope{separator}id", right, left)
        add_family(f"id{separator}scope", left, right)
    return families


def ids() -> st.SearchStrategy[str]:
    """Ids that every store must accept."""
    return st.text(string.ascii_letters + string.digits + "_-", min_size=1, max_size=NAME_LIMIT)


def scopes() -> st.SearchStrategy[str]:
    """Scopes that every store must accept."""
    printable = st.characters(categories=["L", "M", "N", "P", "S"], include_characters=" ")
    return (
        st.text(printable, min_size=1, max_size=NAME_LIMIT // 4)
        .filter(is_ordinary_scope)
        .filter(lambda text: text[0] not in "/\\~" and ".." not in text)
    )


def id_families() -> st.SearchStrategy[IdFamily]:
    """Related ids and scopes. Some are not ordinary names, so a store may reject them."""
    return st.sampled_from(build_id_families())
