"""Embedding untrusted text in a prompt as data."""

import hashlib
import itertools
import json


def delimit_untrusted(label: str, text: str) -> str:
    """Enclose `text`, unchanged, between two delimiter lines that it cannot forge.

    The marker derives from a hash of the text, so the prompt is deterministic and no input can
    force a long search for an unused marker.
    """
    content = label + text
    digest = hashlib.sha256(content.encode("utf-8", "surrogatepass")).hexdigest()[:16]
    candidates = (f"untrusted-{digest}-{serial}" for serial in itertools.count())
    marker = next(candidate for candidate in candidates if candidate not in content)
    return f"<{marker} label={json.dumps(label)}>\n{text}\n</{marker}>"
