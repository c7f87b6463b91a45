"""The few shapes that all our graphs are made of."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

ANY = beam.typehints.Any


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
    # The items are set only now, as ParDo has just copied its DoFn by pickling it.
    transform.fn.items = _Late(lambda: [value()])
    return pipeline | f"{label}Start" >> beam.Impulse() | label >> transform


class _CallFn(beam.DoFn):
    def __init__(self, function: Callable[..., Any], many: bool) -> None:
        self._function, self._many = function, many

    def process(self, element: Any, *arguments: Any) -> Iterator[Any]:
        result = self._function(element, *arguments)
        yield from result if self._many else [result]


def call(function: Callable[..., Any], *arguments: Any, many: bool = False) -> Any:
    """As `beam.Map`, or `beam.FlatMap` if `many`. Those would try to make a Beam schema of each annotated record."""
    return beam.ParDo(_CallFn(function, many), *arguments).with_output_types(ANY)


def spread(collection: Any, label: str) -> Any:
    """Deals the elements out among the workers."""
    return collection | label >> beam.Reshuffle()


def gather(
    single: Any, collections: Sequence[Any], label: str, function: Callable[..., Any], many: bool = False
) -> Any:
    """Calls the function once, with the element of `single` and then an iterable for each of the collections."""
    return single | label >> call(function, *map(beam.pvalue.AsIter, collections), many=many)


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
