"""Warnings that count something. A job adds them up and says each once; a plain function warns at once."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from beam_envlog.errors import DataWarning

Counts = Counter[tuple[str, str]]  # Each key is what is counted, and the remedy.
ADDED_ROWS = ("", "")
_counts: ContextVar[Counts | None] = ContextVar("counts", default=None)


def count(amount: int, what: str, remedy: str = "") -> None:
    if not amount:
        return
    if (counts := _counts.get()) is None:
        warnings.warn(as_warnings({(what, remedy): amount})[0], DataWarning, stacklevel=2)
    else:
        counts[what, remedy] += amount


def count_added_rows(amount: int) -> None:
    """An operation that adds some rows says so, since the rows that it dropped follow from how many there are now."""
    if (counts := _counts.get()) is not None:
        counts[ADDED_ROWS] += amount


@contextlib.contextmanager
def counting_into(counts: Counts) -> Iterator[None]:
    token = _counts.set(counts)
    try:
        yield
    finally:
        _counts.reset(token)


def as_warnings(counts: Mapping[tuple[str, str], int]) -> list[str]:
    return [f"{what}: {total:,}. {remedy}".strip() for (what, remedy), total in sorted(counts.items())]
