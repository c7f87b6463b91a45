"""Where each thread's time goes. Phases nest, and time counts for the innermost one alone."""

import threading
from collections import defaultdict
from time import perf_counter

PHASES = ("reading", "decoding", "transforms", "encoding", "writing")


class _Ledger(threading.local):
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.stack: list[str] = []
        self.since = 0.0


_ledger = _Ledger()


class timing:
    """A context manager that counts the time inside it towards `phase`."""

    __slots__ = ("_phase",)

    def __init__(self, phase: str) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        now, stack = perf_counter(), _ledger.stack
        if stack:
            _ledger.seconds[stack[-1]] += now - _ledger.since
        stack.append(self._phase)
        _ledger.since = now

    def __exit__(self, *_: object) -> None:
        now = perf_counter()
        _ledger.seconds[_ledger.stack.pop()] += now - _ledger.since
        _ledger.since = now


def drain() -> dict[str, float]:
    """Returns this thread's seconds by phase since the last call."""
    seconds, _ledger.seconds = _ledger.seconds, defaultdict(float)
    return seconds
