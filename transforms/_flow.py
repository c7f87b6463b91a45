"""Lets a writer account for every episode, by what is known of the pipeline above it."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._formats._manifest import describe_logs
from beam_envlog._model._episode import Episode
from beam_envlog._read._plan import Plan
from beam_envlog._system import _files
from beam_envlog._write._job import Inflow, Tally
from beam_envlog.transforms import _coder  # noqa: F401  (registers the coder)

_TALLIES = "tallies"


@dataclass(frozen=True, eq=False)
class Reading:
    plan: Plan
    episodes: int
    options: dict[str, Any]


@dataclass(frozen=True)
class Flow:
    readings: tuple[Reading, ...] = ()
    tallies: tuple[Any, ...] = ()  # PCollections, which unlike metrics count a replayed bundle once
    steps: tuple[str, ...] = ()
    filters: tuple[str, ...] = ()
    only_ours: bool = False
    cuts: bool = False

    def inflow(self) -> Inflow:
        plans = [reading.plan for reading in self.readings]
        options = {key: value for reading in self.readings for key, value in reading.options.items()}
        return Inflow(
            episodes=sum(reading.episodes for reading in self.readings) if plans else None,
            accounted=self.only_ours and not (self.cuts and self.filters),
            filters=self.filters,
            logs=[log for plan in plans for log in describe_logs(plan.sources)],
            warnings=[note for plan in plans for note in plan.notes[:100]],
            options={"sources": [_files.shown(root) for plan in plans for root in plan.roots]}
            | options
            | {"transforms": list(self.steps)},
        )


def flow_of(episodes: Any) -> Flow:
    if flow := getattr(episodes, "_beam_envlog_flow", None):
        assert isinstance(flow, Flow)
        return flow
    flows = list(_upstream(episodes, set()))
    fields = ("readings", "tallies", "steps", "filters")
    joined: dict[str, Any] = {
        name: tuple(dict.fromkeys(item for flow in flows for item in getattr(flow, name))) for name in fields
    }
    return Flow(**joined)


def _upstream(collection: Any, seen: set[int]) -> Iterator[Flow]:
    if flow := getattr(collection, "_beam_envlog_flow", None):
        yield flow
    elif id(collection) not in seen and getattr(collection, "producer", None):
        seen.add(id(collection))
        for source in collection.producer.inputs:
            yield from _upstream(source, seen)


def apply(inputs: Any, label: str, dofn: Any, flow: Flow, tallies: bool) -> Any:
    """Applies a DoFn that yields episodes and, if `tallies`, what `tally_output` makes."""
    transform = beam.ParDo(dofn).with_output_types(Episode)
    if tallies:
        outputs = inputs | label >> transform.with_outputs(_TALLIES, main="episodes")
        episodes, counted = outputs["episodes"], outputs[_TALLIES]
        episodes.element_type, counted.element_type = Episode, beam.typehints.Any
        flow = dataclasses.replace(flow, tallies=(*flow.tallies, counted))
    else:
        episodes = inputs | label >> transform
    episodes._beam_envlog_flow = flow
    return episodes


def tally_output(tally: Tally) -> Any:
    """For `finish_bundle`."""
    return beam.pvalue.TaggedOutput(_TALLIES, GlobalWindows.windowed_value(tally))
