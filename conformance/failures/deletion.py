"""The shrinking pass that store programs and rule programs share."""

from collections.abc import Callable, Sequence

from pytest_sema.conformance.program import Step


def delete_steps(
    get_steps: Callable[[], Sequence[Step]], try_steps: Callable[[list[Step]], bool]
) -> None:
    """Try the program without each half, then each quarter, down to each single step.

    `try_steps` returns true if its program still fails, and `get_steps` then returns a shorter one.
    """
    chunk_size = len(get_steps())
    while chunk_size:
        chunk_size = max(chunk_size // 2, 1)
        start = 0
        while start < len(steps := get_steps()):
            if not try_steps([*steps[:start], *steps[start + chunk_size :]]):
                start += chunk_size
        chunk_size = 0 if chunk_size == 1 else chunk_size
