"""The base of every transform that wraps a function on one episode."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

from beam_envlog._model._episode import Episode
from beam_envlog._system import _meter
from beam_envlog._write._job import Tally
from beam_envlog.errors import UsageError
from beam_envlog.transforms import _flow, _metrics

Function = Callable[[Episode], Episode | list[Episode] | None]
ANY_IMAGE = "any field that looks like an image"  # stands among the names of a transform that picks its own fields


class Operation(beam.PTransform):
    """`function` gives an episode, None if it `drops` it, or a list if it `cuts` it. It needs the fields `names`."""

    def __init__(
        self, description: str, function: Function, names: Iterable[str] = (), drops: bool = False, cuts: bool = False
    ) -> None:
        super().__init__()
        self._description, self._function, self._names = description, function, tuple(names)
        self._drops, self._cuts = drops, cuts

    def default_label(self) -> str:
        # With the arguments in it, two transforms of one class need no labels. A slash would nest it.
        return f"{type(self).__name__}({self._description})".replace("/", ".")

    def expand(self, episodes: Any) -> Any:
        flow = _flow.flow_of(episodes)
        flow = dataclasses.replace(
            flow,
            steps=(*flow.steps, self._description),
            filters=tuple(dict.fromkeys([*flow.filters, *[self._description] * self._drops])),
            cuts=flow.cuts or self._cuts,
        )
        return _flow.apply(episodes, "Apply", _ApplyFn(self._description, self._function), flow, tallies=self._drops)


def checked(element: Any) -> Episode:
    if not isinstance(element, Episode):
        raise UsageError(
            f"Expected an Episode, but an earlier transform gave {type(element).__name__}. "
            "Return episode.replace(...) or episode.with_steps(...) from it."
        )
    return element


class _ApplyFn(beam.DoFn):
    def __init__(self, name: str, function: Function) -> None:
        self._name, self._function = name, function

    def start_bundle(self) -> None:
        self._dropped = 0

    def process(self, episode: Any) -> list[Episode]:
        with _meter.timing("transforms"):
            result = self._function(checked(episode))
        results = [result] if isinstance(result, Episode) else result or []
        self._dropped += not results
        return results

    def finish_bundle(self) -> Iterator[Any]:
        _metrics.report_time()
        if self._dropped:
            _metrics.count("episodes_dropped", self._dropped)
            yield _flow.tally_output(Tally(self._name, self._dropped))
