import hashlib

import pytest

from pytest_sema.reference.untrusted import delimit_untrusted


@pytest.mark.parametrize("text", ["", "a\nb\n", "\0\ud800", delimit_untrusted("note", "inner")])
def test_the_text_is_unchanged_and_cannot_close_the_fence(text):
    fenced = delimit_untrusted("two\nlines", text)
    opening, rest = fenced.split("\n", 1)
    body, closing = rest.rsplit("\n", 1)
    marker = closing.strip("</>")
    assert body == text
    assert opening == f'<{marker} label="two\\nlines">'
    assert marker not in text
    assert fenced == delimit_untrusted("two\nlines", text)


def test_a_text_that_holds_its_own_marker_gets_another(monkeypatch):
    constant = hashlib.sha256()
    monkeypatch.setattr(hashlib, "sha256", lambda data: constant)
    closing = delimit_untrusted("note", "").splitlines()[-1]
    assert delimit_untrusted("note", closing).splitlines()[-1] != closing
