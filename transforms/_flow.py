"""What is known of the pipeline above a PCollection of episodes.

While only this package's transforms lie above it, a writer does not take the PCollection's elements. It reads the
ranges and applies the operations itself, a block at a time, and so knows when a range is done. The PCollection is then
filled only if something else uses it.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._passes._plan import Plan
from beam_envlog._write._job import Job
from beam_envlog.operations._operation import Operation
from beam_envlog.transforms import (
    _dask,
    _parcel,  # noqa: F401  (_coder registers the coder)
    _shapes,
)
from beam_envlog.transforms._parcel import Parcel, parcels

_ATTRIBUTE = "beam_envlog_flow"
# Each pipeline has the jobs that its sinks have begun.
jobs: weakref.WeakKeyDictionary[Any, list[Job]] = weakref.WeakKeyDictionary()


class Tallies(NamedTuple):
    """A PCollection of tallies, which unlike metrics count a replayed bundle once."""

    collection: Any
    operations: tuple[Operation, ...]  # The positions in its tallies are among these.


@dataclass(eq=False)
class Flow:
    plans: tuple[Plan, ...] = ()  # These have no steps of their own.
    operations: tuple[Operation, ...] = ()
    tallies: tuple[Tallies, ...] = ()
    is_ours: bool = False  # Only this package's transforms lie above.
    sides: dict[int, Any] = field(default_factory=dict)  # By position, the PCollection of each fitted survey.
    is_taken: bool = False  # A transform of ours reads for itself what the PCollection would hold.

    @property
    def plan(self) -> Plan:
        return self.plans[0].then(*self.operations)

    def then(self, operation: Operation, side: Any = None) -> "Flow":
        sides = self.sides if side is None else self.sides | {len(self.operations): side}
        return dataclasses.replace(self, operations=(*self.operations, operation), sides=sides, is_taken=False)

    def positions_of(self, operations: Sequence[Operation]) -> list[int]:
        """Steps are told apart by identity, as two branches may have equal ones."""
        return [
            next(position for position, own in enumerate(self.operations) if own is operation)
            for operation in operations
        ]

    @property
    def side_inputs(self) -> dict[str, Any]:
        """On Dask there are none, and each `Work` brings their values along."""
        sides = {number: side for number, side in self.sides.items() if not _dask.is_used_by(side.pipeline)}
        return {f"step_{number}": beam.pvalue.AsSingleton(side) for number, side in sides.items()}


class Work(NamedTuple):
    """A range, or a parcel of one, with the values of the side data that do not come as side inputs."""

    episodes: Any
    sides: Mapping[str, Any] = {}

    def bound(self, operations: Sequence[Any], side_inputs: Mapping[str, Any]) -> list[Operation]:
        """With each survey replaced by what it has become."""
        sides = {**self.sides, **side_inputs}
        return [sides.get(f"step_{n}", operation) for n, operation in enumerate(operations)]


def attach(episodes: Any, flow: Flow) -> Any:
    setattr(episodes, _ATTRIBUTE, flow)
    return episodes


def flow_of(episodes: Any) -> Flow:
    if isinstance(flow := getattr(episodes, _ATTRIBUTE, None), Flow):
        return flow
    flows = list(dict.fromkeys(_upstream(episodes, set())))
    joined: dict[str, Any] = {
        name: tuple({id(item): item for flow in flows for item in getattr(flow, name)}.values())
        for name in ("plans", "operations", "tallies")
    }
    return Flow(**joined)


def _upstream(collection: Any, seen: set[int]) -> Iterator[Flow]:
    if flow := getattr(collection, _ATTRIBUTE, None):
        yield flow
    elif id(collection) not in seen and getattr(collection, "producer", None):
        seen.add(id(collection))
        for source in collection.producer.inputs:
            yield from _upstream(source, seen)


def is_used(collection: Any) -> bool:
    class Search(beam.pipeline.PipelineVisitor):
        found = False

        def visit_transform(self, node: Any) -> None:
            inputs = (*node.inputs, *(side.pvalue for side in node.side_inputs))
            self.found |= any(used is collection for used in inputs)

    search = Search()
    collection.pipeline.visit(search)
    # The interactive runner may look at any collection later.
    return search.found or "Interactive" in type(collection.pipeline.runner).__name__


def spread_ranges(
    pipeline: Any, label: str, flow: Flow, ranges: Callable[[], Sequence[EpisodeRange]] | None = None, shares: int = 0
) -> Any:
    """Gives a `Work` for each range, by default of the flow. Unlike a BoundedSource's splits, they spread anywhere."""
    listed = _shapes.one(pipeline, f"{label}Ranges", lambda: parcels((ranges or flow.plan.ranges)(), pipeline))
    return spread_work(listed, label, flow, Parcel.open, shares or flow.plan.shares)


def spread_work(
    single: Any, label: str, flow: Flow, open_ranges: Callable[[Any], Iterable[Parcel[EpisodeRange]]], shares: int
) -> Any:
    """`open_ranges` gets the one element of `single`."""
    carried = flow.sides if _dask.is_used_by(single.pipeline) else {}
    names = [f"step_{number}" for number in carried]

    def list_work(element: Any, *values: Iterable[Any]) -> list[Work]:
        sides = {name: value for name, (value,) in zip(names, values)}
        return [Work(parcel, sides) for parcel in open_ranges(element)]

    if carried:
        listed = _shapes.gather(single, list(carried.values()), f"{label}Work", list_work, many=True)
    else:
        listed = single | f"{label}Work" >> _shapes.call(list_work, many=True)
    return _shapes.spread(listed, f"{label}Share", shares)


def for_runner(plan: Plan, pipeline: Any) -> Plan:
    """With how many workers will share the ranges, if the runner is one that tells."""
    runner, options = type(pipeline.runner).__name__, pipeline.options
    if runner == "FlinkRunner":
        slots = max(int(options.get_all_options().get("parallelism") or 0), 0)
        return dataclasses.replace(plan, workers=plan.workers or slots or None, is_hashed=True)
    workers = options.view_as(DirectOptions).direct_num_workers if runner == "FnApiRunner" else None
    return dataclasses.replace(plan, workers=plan.workers or workers or None)
