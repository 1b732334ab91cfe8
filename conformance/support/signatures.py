"""Signatures of user code."""

import annotationlib
import inspect
from collections.abc import Callable


def get_signature(
    function: Callable[..., object], *, follow_wrapped: bool = True
) -> inspect.Signature:
    """Annotations stay unevaluated, since they may name a `TYPE_CHECKING` import."""
    return inspect.signature(
        function, follow_wrapped=follow_wrapped, annotation_format=annotationlib.Format.STRING
    )
