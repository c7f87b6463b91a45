"""What Beam's Dask runner needs in place of the parts of Beam that it lacks. docs/architecture.md says why.

It knows only Create, ParDo, GroupByKey and Flatten, and passes over any other transform without a word. A PCollection
is a Dask bag there, and each of its partitions is one task.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._system import _installation
from beam_envlog.errors import UsageError

ANY = beam.typehints.Any
IS_IDLE = "beam_envlog_is_idle"  # A PCollection with this function need not be computed if the function says so.
_USUAL_PARTITION_SIZE = 128
_MOST_BRANCHES = 32  # Dask shuffles more partitions than this in several stages.
_TRANSLATED = (beam.Create, beam.Reshuffle, beam.GroupByKey, beam.Flatten)


class Answer(NamedTuple):
    """Of all elements at the ends of a pipeline, only these reach the client."""

    value: Any


def is_used_by(pipeline: Any) -> bool:
    return type(pipeline.runner).__name__ == "DaskRunner"


def stop_if_cancelled() -> None:
    """Dask lets a task run on after its job was cancelled. Should the task be wanted again, it starts anew."""
    if (module := sys.modules.get("distributed.worker")) and (key := getattr(module.thread_state, "key", None)):
        task = module.get_worker().state.tasks.get(key)
        if task is not None and task.state == "cancelled":
            raise sys.modules["distributed"].Reschedule


def start(pipeline: Any, label: str) -> Any:
    """In place of an Impulse."""
    adopt(pipeline)
    return pipeline | label >> beam.Create([None])


def spread(collection: Any, label: str, partitions: int) -> Any:
    """In place of a Reshuffle. It deals the elements out in turn, to at least this many partitions."""
    if (missing := partitions - _partitions(collection)) > 0:
        size = collection.pipeline.options.get_all_options().get("partition_size") or _USUAL_PARTITION_SIZE
        empty = collection.pipeline | f"{label}Partitions" >> beam.Create(range(missing * size))
        collection = (collection, empty | f"{label}Empty" >> beam.ParDo(_DropFn())) | f"{label}Widen" >> beam.Flatten()
    keyed = collection | f"{label}Key" >> beam.ParDo(_DealFn(_after_grouping(_partitions(collection))))
    return keyed | label >> beam.GroupByKey() | f"{label}Open" >> beam.ParDo(_UngroupFn()).with_output_types(ANY)


def gather(collections: Sequence[Any], label: str) -> Any:
    """In place of side inputs, which would be computed again. It gives one element, with a list for each collection."""
    numbered = [own | f"{label}Number{n}" >> beam.ParDo(_NumberFn(n)) for n, own in enumerate(collections)]
    grouped = numbered | f"{label}Join" >> beam.Flatten() | f"{label}Group" >> beam.GroupByKey()
    return grouped | f"{label}Sort" >> beam.ParDo(_SortFn(len(collections))).with_output_types(ANY)


def only(collection: Any, label: str, kind: type) -> Any:
    """In place of a tagged output, whose elements all land in the main one."""
    collection.producer.transform.beam_envlog_sorts_its_outputs = True
    return collection | label >> beam.ParDo(_DropFn(kind)).with_output_types(ANY)


class _DropFn(beam.DoFn):
    def __init__(self, *kept: type) -> None:
        self._kept = kept

    def process(self, element: Any) -> Iterator[Any]:
        if isinstance(element, self._kept):
            yield element


class _DealFn(beam.DoFn):
    def __init__(self, partitions: int) -> None:
        self._partitions = partitions

    def start_bundle(self) -> None:
        self._count = 0

    def process(self, element: Any) -> Iterator[tuple[int, Any]]:
        yield _keys_of(self._partitions)[self._count % self._partitions], element
        self._count += 1


class _NumberFn(beam.DoFn):
    def __init__(self, number: int) -> None:
        self._number = number

    def process(self, element: Any) -> Iterator[tuple[int, Any]]:
        yield 0, (self._number, element)


class _CheckedFn(beam.DoFn):
    """All work follows one of these, so a worker that joins late does none with other code than the client's."""

    def __init__(self) -> None:
        self._build = _installation.description()

    def setup(self) -> None:
        if (own := _installation.description()) != self._build:
            raise UsageError(f"A Dask worker has {own}, and the job needs {self._build}. Install the same there.")


class _UngroupFn(_CheckedFn):
    def process(self, group: tuple[int, Iterable[Any]]) -> Iterator[Any]:
        yield from group[1]


class _SortFn(_CheckedFn):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def process(self, group: tuple[int, Iterable[tuple[int, Any]]]) -> Iterator[Any]:
        lists: list[list[Any]] = [[] for _ in range(self._count)]
        for number, element in group[1]:
            lists[number].append(element)
        yield lists


@functools.cache
def _keys_of(partitions: int) -> list[int]:
    """A key that Dask hashes to each partition. Only the balance depends on these being right."""
    from dask.base import tokenize

    found: dict[int, int] = {}
    for key in itertools.takewhile(lambda _: len(found) < partitions, itertools.count()):
        found.setdefault(int(tokenize(key), 16) % partitions, key)
    return [found[partition] for partition in range(partitions)]


def _after_grouping(partitions: int) -> int:
    stages = math.ceil(math.log(partitions) / math.log(_MOST_BRANCHES))
    return partitions if stages <= 1 else int(math.ceil(partitions ** (1 / stages)) ** stages)


def _partitions(collection: Any) -> int:
    """As many as the runner will give the collection."""
    node = collection.producer
    enclosing = itertools.takewhile(
        bool, itertools.accumulate(itertools.count(), lambda own, _: own.parent, initial=node)
    )
    node = next((own for own in enclosing if type(own.transform) is beam.Create), node)
    if type(node.transform) is beam.Create:
        options, count = collection.pipeline.options.get_all_options(), len(node.transform.values)
        size = (
            math.ceil(count / options["npartitions"]) if options.get("npartitions") else options.get("partition_size")
        )
        return max(1, math.ceil(count / (size or _USUAL_PARTITION_SIZE)))
    total = sum(map(_partitions, node.inputs))
    return _after_grouping(total) if type(node.transform) is beam.GroupByKey else total


def adopt(pipeline: Any) -> None:
    """Has the pipeline checked and completed when it is run, as only then are all its transforms known."""
    if is_used_by(pipeline) and "run" not in vars(pipeline):
        pipeline.run = functools.partial(_run, pipeline, pipeline.run)


def _run(pipeline: Any, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The runner computes only the last PCollection that was made, so all ends are joined into one."""
    if str(pipeline.options.get_all_options().get("address")).startswith("inproc:"):
        raise UsageError("Beam's Dask runner repeats elements on workers inside this process. Use processes=True.")
    pipeline.visit(survey := _Survey())
    ends = [own for own in survey.made if id(own) not in survey.used and not getattr(own, IS_IDLE, bool)()]
    answers = [end | f"BeamEnvlogEnd{n}" >> beam.ParDo(_DropFn(Answer)) for n, end in enumerate(ends)]
    answers | "BeamEnvlogEnds" >> beam.Flatten(pipeline=pipeline)
    return run(*arguments, **options)


class _Survey(beam.pipeline.PipelineVisitor):
    """Finds the PCollections that nothing uses, and raises for a transform that would give wrong results."""

    def __init__(self) -> None:
        self.made: list[Any] = []
        self.used: set[int] = set()
        self._replaced: Any = None  # The runner replaces this composite transform, with all that is inside it.

    def enter_composite_transform(self, node: Any) -> None:
        if self._replaced is None and type(node.transform) in _TRANSLATED:
            self.visit_transform(node)
            self._replaced = node

    def leave_composite_transform(self, node: Any) -> None:
        if node is self._replaced:
            self._replaced = None

    def visit_transform(self, node: Any) -> None:
        if self._replaced is not None:
            return
        self.used.update(map(id, (*node.inputs, *(side.pvalue for side in node.side_inputs))))
        self.made += [own for own in node.outputs.values() if isinstance(own, beam.PCollection)]
        transform = node.transform
        if type(transform) is beam.ParDo:
            has_tags = len(node.outputs) > 1 and not hasattr(transform, "beam_envlog_sorts_its_outputs")
            cause = "mixes tagged outputs into one. Use a beam.Filter for each" if has_tags else ""
        elif type(transform) is beam.WindowInto:
            is_global = isinstance(transform.windowing.windowfn, GlobalWindows)
            cause = "" if is_global else "has no windows. Group by a key of your own"
        else:
            cause = "" if type(transform) in _TRANSLATED else f"has no {type(transform).__name__}. Use another runner"
        if cause:
            raise UsageError(f"{node.full_label}: Beam's Dask runner {cause}.")
