"""What a running job says of itself."""

import threading
from collections import Counter
from collections.abc import Callable

from apache_beam.metrics import Metrics

from beam_envlog._passes._tally import Tally
from beam_envlog._system import _meter
from beam_envlog.transforms import _dask

NAMESPACE = "beam_envlog"

# Episodes by stage, and microseconds by phase, in this process. The local runner shows Beam's metrics only at the end,
# which is too late for a progress bar, and the Dask runner has none.
_progress: Counter[str] = Counter()
_lock = threading.Lock()


def progress() -> dict[str, int]:
    with _lock:
        return dict(_progress)


def advance(stage: str, amount: int) -> None:
    with _lock:
        _progress[stage] += amount


def advancing(stage: str) -> Callable[[int], None]:
    """For long work, which calls the result often."""

    def note(amount: int) -> None:
        advance(stage, amount)
        _dask.stop_if_cancelled()

    return note


def count(name: str, amount: int) -> None:
    Metrics.counter(NAMESPACE, name).inc(amount)
    advance(name, amount)


def report_time() -> None:
    for phase, seconds in _meter.drain().items():
        count(f"{phase}_us", round(seconds * 1e6))


def report_tally(tally: Tally) -> None:
    count("episodes_read", tally.read)
    count("episodes_dropped", sum(tally.dropped.values()))
    report_time()
