"""Where each thread's time goes. Phases nest, and time counts for the innermost one alone."""

import threading
from collections import defaultdict
from time import perf_counter

PHASES = ("reading", "decoding", "transforms", "encoding", "writing")


class _Clock(threading.local):
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.stack: list[str] = []
        self.since = 0.0


_clock = _Clock()


class timing:
    """A context manager that counts the time inside it towards `phase`."""

    __slots__ = ("_phase",)

    def __init__(self, phase: str) -> None:
        self._phase = phase

    def __enter__(self) -> None:
        now, stack = perf_counter(), _clock.stack
        if stack:
            _clock.seconds[stack[-1]] += now - _clock.since
        stack.append(self._phase)
        _clock.since = now

    def __exit__(self, *_: object) -> None:
        now = perf_counter()
        _clock.seconds[_clock.stack.pop()] += now - _clock.since
        _clock.since = now


def drain() -> dict[str, float]:
    """Returns this thread's seconds by phase since the last call."""
    seconds, _clock.seconds = _clock.seconds, defaultdict(float)
    return seconds
