"""Masking passwords in text, by their syntax and by the values that this process has registered."""

import contextlib
import functools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from pytest_sema.conformance.support.nested_strings import find_nested_strings

MASK = "***"

type _Span = tuple[int, int]

_SECRET_NAME = re.compile(r"pass|pw|secret|token|key|auth|cred|dsn|url|uri|conn", re.IGNORECASE)
_HARMLESS_VALUE = re.compile(r"[A-Za-z_-]{0,24}|[0-9.]{1,8}")
_PASSWORD_NAME = re.compile(
    r"pass(?:word|wd|phrase)(?![a-z]|_(?:file|path|enc|env|min|max))"
    r"|(?:(?<![a-z])(?:db|pg)?(?:pass|pwd?|auth)|secret(?:_value)?|token"
    r"|(?:api|access|secret|private)[_-]?key)\d{0,3}$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Za-z][a-z_-]{0,23}|[A-Z_]{1,24}|[0-9]{1,16}")
# Default passwords that are also user names, schemes and words in ordinary messages.
_COMMON_WORD = re.compile(
    r".{1,3}|postgres(?:ql)?|redis|mysql|mariadb|mongo(?:db)?|sqlite|root|admin|user|guest"
    r"|(?:py)?test(?:s|ing)?|pass(?:word)?|secret|token|example|default|local(?:host)?"
    r"|database|docker|sema|store|true|false|none|null",
    re.IGNORECASE,
)

# Every scan in these patterns is bounded or consumes its input, so matching is linear.
_KEY = r"(?:pass(?:word|wd|phrase)|pwd|secret|api_?key|(?:[?&]|access_?|auth_?)token)"
_QUOTED = r"""b?(?:\\['"]([^\\\n]*+)|'((?:[^'\\\n]|\\.)*+)|"((?:[^"\\\n]|\\.)*+))"""
_URL_PASSWORD = re.compile(
    r"""://[^\s:/'"]*+:(?!\d{1,5}[/?,])((?:(?!://)[^\s'"@])++(?:@[^\s'"@/?]*+(?=@))*)@"""
    r"""|://[^\s:/'"]*+:(?!\d{1,5}\b)([^\s'"@/.]++)(?= ?\.\.\.)"""
    r"""|://([^\s:/'"@]{20,}+)@"""
)
_ASSIGNED_PASSWORD = re.compile(
    rf"""{_KEY}(?:\\?['"]\]?)?(?:: [\w |]{{1,20}}(?== ))? {{0,30}}(?:==?|:) {{0,8}}{_QUOTED}"""
    rf"""|{_KEY}(?:=| = (?=[^\s(\[.]{{1,256}}+(?:\s|$)))(?!=)(\{{[^\s;}}]*+\}}?|[^\s&;'"]++)"""
    rf"""|--[\w-]{{0,24}}(?:pass(?:word|wd)?|secret|token)[ =](?!-)(?:{_QUOTED}|([^\s'"]++))"""
    r"""|password: (?=[a-z]{0,64}\d)([^\s'"]++)""",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\*\*\*.*|\$\{?[A-Z_]+\}?|None|VALUE|os\.environ.*|")
_LENIENT_DSN = re.compile(r"(?:[\w+:]+://[^:/@]*|[\w.-]+):(?!//|\d{1,5}/)(.+)@[\w\[/][^@]*")
_PASSWORD_CONTEXT = re.compile(r"""(?:password|passwd|pwd|auth)(?: is| was)?[ :='"]{1,4}$""", re.I)
_IDENTIFIER_PREFIX = re.compile(r"(?:\w[.-]|/)$")
_IDENTIFIER_SUFFIX = re.compile(r"[./:-]\w|://|\(")
_ELLIPSIS = re.compile(r" ?\.\.\. ?")
_MIN_FRAGMENT_LENGTH = 3
_MAX_VALUE_LENGTH = 4096

_registered_secrets: set[str] = set()


def is_password_name(name: str) -> bool:
    return bool(_PASSWORD_NAME.search(name))


def may_be_secret(name: str, value: str) -> bool:
    if _SECRET_NAME.search(name) or value in _registered_secrets:
        return True
    return not (_HARMLESS_VALUE.fullmatch(value) or os.path.exists(value))


def register_secrets(name: str, value: object) -> None:
    """Register each string in `value` whose name or syntax marks it as a password."""
    for key, text in find_nested_strings(name, value):
        if len(text) <= _MAX_VALUE_LENGTH:
            _registered_secrets.update(_extract_passwords(key, text))


def register_option(name: str, value: str) -> None:
    """An option's name need not reveal that it is a password, so its whole value is registered."""
    _registered_secrets.update(_get_option_secrets(name, value))
    register_secrets(name, value)


def register_environment() -> None:
    with contextlib.suppress(KeyError):  # another thread deleted a variable
        for name, value in os.environ.items():
            if len(value) <= _MAX_VALUE_LENGTH and name != "PYTEST_CURRENT_TEST":
                _registered_secrets.update(_extract_passwords(name, value))


def redact(text: str, public_text: str = "", extra_secrets: Iterable[str] = ()) -> str:
    """Mask every password in `text`.

    A password that is a plain word and occurs in `public_text` is masked only where the syntax
    marks it as a password.
    """
    register_environment()
    spans = list(_find_by_syntax(text))
    for secret in _registered_secrets.union(extra_secrets):
        spans += _find_by_value(text, secret, public_text)
    parts: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not parts:
            parts += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def redact_identifier(text: str) -> str:
    """For ids and the kit's own text, where a plain word that equals a password is not one."""
    return redact(text, public_text=text)


def redact_target(name: str) -> str:
    """Of the forms of a target, only an `exec:` command line can contain a password."""
    if not name.startswith("exec:"):
        return name
    with contextlib.suppress(ValueError):  # an unclosed quote is reported when the target loads
        register_secrets("", shlex.split(name.removeprefix("exec:")))
    return redact_identifier(name)


class Redactor:
    """`redact` for one store, which also masks each of its `values` that may be a secret."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._secrets: set[str] = set()
        for name, value in values.items():
            register_secrets(name, value)
            if isinstance(value, str):
                self._secrets |= _get_option_secrets(name, value)

    def __call__(self, text: str, public_text: str = "") -> str:
        return redact(text, public_text, self._secrets)


def _get_option_secrets(name: str, value: str) -> set[str]:
    return _get_encodings(value) if value and may_be_secret(name, value) else set()


def _get_encodings(secret: str) -> set[str]:
    escaped = [escape(secret)[1:-1] for escape in (ascii, repr, json.dumps)]
    quoted = [encode(secret, safe="", errors="replace") for encode in (quote, quote_plus)]
    return {secret, *escaped, *quoted}


@functools.lru_cache(maxsize=4096)
def _extract_passwords(name: str, value: str) -> frozenset[str]:
    passwords = [value[start:end] for start, end in _find_by_syntax(value)]
    if not passwords and (dsn := _LENIENT_DSN.fullmatch(value)):
        passwords.append(dsn[1])
    passwords += [unquote(password) for password in passwords]
    if is_password_name(name) and not (os.path.isabs(value) and os.path.exists(value)):
        passwords.append(value)
    passwords = [password for password in passwords if password.strip() and MASK not in password]
    return frozenset().union(*map(_get_encodings, passwords))


def _find_by_syntax(text: str) -> Iterator[_Span]:
    for match in _URL_PASSWORD.finditer(text):
        if not _PLACEHOLDER.fullmatch(match[match.lastindex or 0]):
            yield match.span(match.lastindex or 0)
    for match in _ASSIGNED_PASSWORD.finditer(text):
        start, end = match.span(match.lastindex or 0)
        value = text[start:end] if text[start - 1] in "'\"" else text[start:end].rstrip(",)]")
        if not (_PLACEHOLDER.fullmatch(value) or match[0].startswith("PWD=/")):
            yield start, start + len(value)


def _find_by_value(text: str, secret: str, public_text: str) -> Iterator[_Span]:
    is_common = bool(_COMMON_WORD.fullmatch(secret))
    is_word = is_common or len(secret) < 6 or bool(_WORD.fullmatch(secret))
    if secret in text:
        is_public = is_common or (is_word and secret in public_text)
        pattern = re.escape(secret)
        if is_word:
            pattern = rf"(?:(?<!\w)|(?<=\\[nrt])){pattern}(?!\w)"
        elif len(secret) < 12:
            pattern = rf"{pattern}(?!_)"
        for match in re.finditer(pattern, text):
            if not is_word or _is_used_as_password(text, match.span(), is_public):
                yield match.span()
    if not is_word:
        yield from _find_fragments(text, secret)


def _is_used_as_password(text: str, span: _Span, is_public: bool) -> bool:
    """Whether the word at `span`, which equals a password, is an occurrence of that password."""
    before, after = text[max(0, span[0] - 20) : span[0]], text[span[1] : span[1] + 3]
    if after.startswith("@") and re.search(r"\w[:/]$", before):
        return True
    if _IDENTIFIER_PREFIX.search(before) or _IDENTIFIER_SUFFIX.match(after):
        return False
    return not is_public or bool(_PASSWORD_CONTEXT.search(before))


def _find_fragments(text: str, secret: str) -> Iterator[_Span]:
    """What remains of `secret` next to an ellipsis, where pytest or a driver truncated `text`."""
    head, tail = secret[:_MIN_FRAGMENT_LENGTH], secret[-_MIN_FRAGMENT_LENGTH:]
    if "..." not in text or "://" in secret or (head not in text and tail not in text):
        return
    for match in _ELLIPSIS.finditer(text):
        start, end = match.span()
        index = text.find(head, max(0, start - len(secret)), start)
        if index >= 0 and secret.startswith(text[index:start]):
            yield index, start
        index = text.rfind(tail, end, end + len(secret))
        if index >= 0 and secret.endswith(text[end : index + len(tail)]):
            yield end, index + len(tail)
