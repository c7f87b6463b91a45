"""Makes a segment of each path that the user's function is to read."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beam_envlog._formats._abilities import MakesBlocks, RunReader, even_sizes
from beam_envlog._formats._reader import Found, Source
from beam_envlog._formats._reader_function import ReaderFunction
from beam_envlog._formats._segment import Empty, ReadOptions, Segment, damage
from beam_envlog._formats._shared import _episode_files
from beam_envlog._model import _columns, _facts
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._system import _cache, _files, _meter
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError

NAME = "custom"
_TRIED_PATHS = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class _OnePath(MakesBlocks):
    function: ReaderFunction
    id: str
    plan_id: str

    lists_by_reading = True

    def episode_id(self, number: int) -> str:
        return self.id

    def grouper(
        self, start: int, stop: int, first_index: int, options: ReadOptions, cached: bool
    ) -> tuple[RunReader, Array]:
        return functools.partial(self._episode, first_index, cached), even_sizes(self)[start:stop]

    def _episode(self, index: int, cached: bool, start: int, stop: int) -> Iterator[Block | Empty]:
        if (block := _cache.chunks.get(key := (self.plan_id, self.location))) is None:
            try:
                with _meter.timing("decoding"):
                    block = self.function.read(self.location)
            except DamageError as error:
                raise damage(error, index, index) from None
            if block is not None and cached:
                _cache.chunks.put(key, block, block.nbytes)
        if block is None:
            yield Empty(index, self.id)
            return
        naming = {"id": self.id, "is_named": True, "first_step": _facts.WHOLE, "source": self.source_name}
        legend = block.legend
        yield block.replace(legend=legend, index=index, origin=index, **naming)


def _ids(locations: Sequence[str]) -> dict[str, str]:
    """The last two parts of each path, or as many as tell all of them apart."""
    parts = [_files.shown(location).replace("\\", "/").split("/") for location in locations]
    depths = range(2, max(map(len, parts)) + 1)
    depth = next((n for n in depths if len({tuple(own[-n:]) for own in parts}) == len(parts)), depths.stop)
    return {location: "/".join(own[-depth:]) for location, own in zip(locations, parts)}


def _stamp(location: str) -> Stamp:
    if _files.kind(location) == "folder":
        return Stamp.of_folder(location, _files.list_files(location))
    return Stamp.of(location, _files.entry(location))


def _sample(function: ReaderFunction, stamps: Sequence[Stamp]) -> tuple[Legend, float]:
    """What the first episode means, and how many bytes it takes for each that is stored."""
    for stamp in stamps[:_TRIED_PATHS]:
        with contextlib.suppress(DamageError):  # Reading will say so, or skip it.
            if (block := function.read(stamp.location)) is not None:
                size = _columns.size_in_bytes(block.columns)
                return block.legend, size / max(stamp.size, 1)
    return Legend(), 1.0


def plan(locations: Sequence[str], function: ReaderFunction, plan_id: str) -> list[Source]:
    """The paths in one folder are one source."""
    ids, folders = _ids(locations), _episode_files.by_folder(list(map(Found, locations)))
    ordered = [one.location for own in folders.values() for one in own]
    stamps = dict(zip(ordered, _files.in_parallel(_stamp, ordered, _episode_files.threads_for(ordered[0]))))
    legend, growth = _sample(function, list(stamps.values()))

    def segment(location: str, folder: str) -> Segment:
        return _OnePath(
            location=location,
            source=folder,
            stamps=(stamps[location],),
            num_episodes=1,
            stored_bytes=stamps[location].size,
            decoded_bytes=max(1, round(growth * stamps[location].size)),
            legend=legend,
            function=function,
            id=ids[location],
            plan_id=plan_id,
        )

    return [
        Source(folder, [segment(one.location, folder) for one in own], legend, version=function.name, format=NAME)
        for folder, own in folders.items()
    ]
