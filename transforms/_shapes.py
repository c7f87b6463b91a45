"""The few shapes that all our graphs are made of. Only these differ from one runner to another."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._model._episode import Episode
from beam_envlog._passes._tally import Tally
from beam_envlog.transforms import _dask

ANY = beam.typehints.Any
TALLIES = "tallies"


class _Late:
    """Pickles as what a function then returns. Beam pickles a DoFn when the pipeline is complete and is run."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._function(),)


class _GiveFn(beam.DoFn):
    def __init__(self) -> None:
        self.items: Any = []

    def process(self, _: Any) -> Iterator[Any]:
        yield from self.items


def one(pipeline: Any, label: str, value: Callable[[], Any] = lambda: None) -> Any:
    """A PCollection of one element, which is decided only when the pipeline is run."""
    transform = beam.ParDo(_GiveFn()).with_output_types(ANY)
    if _dask.is_used_by(pipeline):
        # Dask pickles each DoFn several times.
        start, value = _dask.start(pipeline, f"{label}Start"), functools.cache(value)
    else:
        start = pipeline | f"{label}Start" >> beam.Impulse()
    # The items are set only now, as ParDo has just copied its DoFn by pickling it.
    transform.fn.items = _Late(lambda: [value()])
    return start | label >> transform


class _CallFn(beam.DoFn):
    def __init__(self, function: Callable[..., Any], many: bool) -> None:
        self._function, self._many = function, many

    def process(self, element: Any, *arguments: Any) -> Iterator[Any]:
        result = self._function(element, *arguments)
        yield from result if self._many else [result]


def call(function: Callable[..., Any], *arguments: Any, many: bool = False) -> Any:
    """As `beam.Map`, or `beam.FlatMap` if `many`. Those would try to make a Beam schema of each annotated record."""
    return beam.ParDo(_CallFn(function, many), *arguments).with_output_types(ANY)


def spread(collection: Any, label: str, shares: int = 1) -> Any:
    """Deals the elements out among the workers. A runner that cannot decide in how many shares gets at least these."""
    if _dask.is_used_by(collection.pipeline):
        return _dask.spread(collection, label, shares)
    return collection | label >> beam.Reshuffle()


def gather(
    single: Any, collections: Sequence[Any], label: str, function: Callable[..., Any], many: bool = False
) -> Any:
    """Calls the function once, with the element of `single` and then an iterable for each of the collections."""
    if _dask.is_used_by(single.pipeline):
        lists = _dask.gather([single, *collections], label)
        return lists | label >> call(lambda own: function(own[0][0], *own[1:]), many=many)
    return single | label >> call(function, *map(beam.pvalue.AsIter, collections), many=many)


def with_tallies(collection: Any, label: str, transform: Any) -> tuple[Any, Any]:
    """Applies a ParDo that gives episodes, and tallies under their tag. Returns a PCollection of each."""
    outputs = collection | label >> transform.with_output_types(Episode).with_outputs(TALLIES, main="episodes")
    episodes, tallies = outputs["episodes"], outputs[TALLIES]
    if _dask.is_used_by(collection.pipeline):
        _dask.adopt(collection.pipeline)
        episodes, tallies = (
            _dask.only(episodes, f"{label}Episodes", Episode),
            _dask.only(tallies, f"{label}Tallies", Tally),
        )
        setattr(tallies, _dask.IS_IDLE, lambda: True)
    episodes.element_type, tallies.element_type = Episode, ANY
    return episodes, tallies


class _MergeFn(beam.DoFn):
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def start_bundle(self) -> None:
        self._total: Any = None

    def process(self, part: Any) -> None:
        self._total = self._make() if self._total is None else self._total
        self._total.merge(part)

    def finish_bundle(self) -> Iterator[Any]:
        if self._total is not None:
            yield GlobalWindows.windowed_value(self._total)


def merged(parts: Any, label: str, make: Callable[[], Any]) -> Any:
    """One element, into which all parts have been merged. `make` gives an empty one, which has the method `merge`."""

    def merge_all(_: None, totals: Iterable[Any]) -> Any:
        whole = make()
        for total in totals:
            whole.merge(total)
        return whole

    totals = parts | f"{label}Bundles" >> beam.ParDo(_MergeFn(make)).with_output_types(ANY)
    return gather(one(parts.pipeline, f"{label}Once"), [totals], label, merge_all)
