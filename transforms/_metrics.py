"""What a running job says of itself."""

from collections import Counter

from apache_beam.metrics import Metrics

from beam_envlog._passes._tally import Tally
from beam_envlog._system import _meter

NAMESPACE = "beam_envlog"

# Episodes by stage, in this process. Beam's local runner shows metrics only at the end, too late for a progress bar.
progress: Counter[str] = Counter()


def count(name: str, amount: int) -> None:
    Metrics.counter(NAMESPACE, name).inc(amount)


def report_time() -> None:
    for phase, seconds in _meter.drain().items():
        count(f"{phase}_us", round(seconds * 1e6))


def report_tally(tally: Tally) -> None:
    count("episodes_read", tally.read)
    count("episodes_dropped", sum(tally.dropped.values()))
    report_time()
