"""The third stage: writes each final file that no staged part already is."""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._format import Format
from beam_envlog._formats._manifest import MANIFEST, read_manifest
from beam_envlog._formats._output import Outputs
from beam_envlog._formats._range import EpisodeRange, spans_of
from beam_envlog._formats._reader import Found, Planning
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._writer import DATA, Part, WritesDirectly
from beam_envlog._model import _types
from beam_envlog._model._block import Block, group_by_size, merge
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._passes._loop import uncounted
from beam_envlog._system import _files, _meter
from beam_envlog._system.stores._store import FileInfo
from beam_envlog._write._job import Job
from beam_envlog._write._roster import Roster
from beam_envlog._write.layout import _identities
from beam_envlog._write.layout._addresses import Addresses
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog._write.staging import _spill
from beam_envlog._write.staging._staging import arranged

_WINDOW_BYTES = 32 << 20
Windows = Iterable[list[Block]]


def windows_of(job: Job, blueprints: Sequence[Blueprint]) -> list[Windows]:
    """The episodes of each, in order and a few megabytes at a time. Several must be small, and are read together."""
    first, addresses = blueprints[0], [blueprint.addresses for blueprint in blueprints if blueprint.addresses]
    if len(blueprints) == 1:
        return [_read(job, addresses[0], first.schema, DATA in first.tables) if addresses else ()]
    whole = merge([block for window in _read(job, Addresses.join(addresses), first.schema, True) for block in window])
    edges = np.cumsum([0, *(blueprint.part.episodes for blueprint in blueprints)])
    return [[[whole.reorder(np.arange(start, stop))]] for start, stop in itertools.pairwise(edges)]


class _Stretch(NamedTuple):
    """The episodes `start` to `stop` of one frame of a spill, or of a part."""

    holder: int
    frame_start: int
    frame_end: int
    start: int
    stop: int


def _stretches(wanted: Array) -> tuple[list[_Stretch], Array]:
    """The stretches that cover some addresses, and where each address lies among all episodes of those stretches.

    A holder is in final order, so the episodes that are wanted of one frame are all but neighbours.
    """
    order = np.lexsort((wanted["slot"], wanted["frame_start"], wanted["holder"]))
    ordered = wanted[order]
    opens_frame = np.ones(len(ordered), bool)
    opens_frame[1:] = (np.diff(ordered["holder"]) != 0) | (np.diff(ordered["frame_start"]) != 0)
    firsts, lasts = ordered[opens_frame], ordered[np.roll(opens_frame, -1)]
    starts, stops = firsts["slot"], lasts["slot"] + 1
    columns = firsts["holder"], firsts["frame_start"], firsts["frame_end"], starts, stops
    episodes_before = np.cumsum(stops - starts) - (stops - starts)
    places = np.empty(len(wanted), np.int64)
    places[order] = (episodes_before - starts)[np.cumsum(opens_frame) - 1] + ordered["slot"]
    return list(map(_Stretch._make, np.stack(columns, axis=1).tolist())), places


def _read(job: Job, addresses: Addresses, schema: Schema, with_steps: bool) -> Iterator[list[Block]]:
    parts, spills = addresses.parts, addresses.spills
    needed = schema if with_steps else schema._replace(steps=_types.NONE)

    @functools.lru_cache(maxsize=4)  # Each reader may hold a row group.
    def reader(holder: int) -> Callable[[int, int], Iterable[Block]]:
        return _part_reader(job, *parts[holder], with_steps)

    def blocks(holder: int, stretches: list[_Stretch]) -> Iterable[Block]:
        if holder >= len(parts):
            frames = [(own.frame_start, own.frame_end, own.start, own.stop) for own in stretches]
            return _spill.read_frames(spills[holder - len(parts)], frames)
        (stretch,) = stretches
        return reader(holder)(stretch.start, stretch.stop)

    for start, stop in group_by_size(addresses.episodes["decoded_bytes"], _WINDOW_BYTES):
        stretches, order = _stretches(addresses.episodes[start:stop])
        with _meter.timing("decoding"):
            by_holder = itertools.groupby(stretches, lambda stretch: stretch.holder)
            read = [block for holder, own in by_holder for block in blocks(holder, list(own))]
        with _meter.timing("encoding"):
            window = arranged([run for block in read for run in _shared(block)], order, needed)
        del read
        yield window


def _part_reader(job: Job, part: Part, schema: Schema, with_steps: bool) -> Callable[[int, int], Iterable[Block]]:
    if isinstance(job.writer, WritesDirectly):
        return job.writer.read_part(part, schema, with_steps)
    # Other writers stage no parts, so this is a published one. It is read as any dataset is, and prepared again.
    manifest = _files.entry(_files.join(job.output, MANIFEST))
    episodes, first = _published(job.output, job.writer.format, manifest), part.place.first_episode

    def read(start: int, stop: int) -> Iterable[Block]:
        items = episodes.part(first + start, first + stop).read(ReadOptions())
        return uncounted(job.writer.operations(), [item for item in items if isinstance(item, Block)])

    return read


@functools.lru_cache(maxsize=1)
def _published(folder: str, format_: Format, _manifest_entry: FileInfo) -> EpisodeRange:
    """A dataset is planned once for all of its parts that move, and anew once its manifest has changed."""
    found = Found(folder, manifest=read_manifest(folder))
    source = format_.new_reader().plan(found, Planning(uuid.uuid4().hex))
    return EpisodeRange(spans_of(source.segments), source.legend)


def assemble(job: Job, blueprint: Blueprint, windows: Windows, on_progress: Callable[[int], None]) -> Blueprint:
    part, schema, outputs = blueprint.part, blueprint.schema, Outputs(job.new_staged_name)
    writer = job.writer.open(outputs, blueprint.tables, schema, part.place if job.needs_places else None)
    roster, done = Roster.unpack(blueprint.roster), 0
    for blocks in windows:
        own = slice(done, done + sum(map(len, blocks)))
        with _meter.timing("encoding"):
            blocks = list(map(job.with_stored_sources, blocks))
            unnamed = None if blueprint.unnamed is None else blueprint.unnamed[own]
            writer.write(list(_under_final_roster(blocks, roster.take(own), unnamed)), schema)
        on_progress(own.stop - own.start)
        done = own.stop
    with _meter.timing("encoding"):
        summary = writer.close()
        return Blueprint(
            part._replace(files=part.files | outputs.finish(), summary=summary), schema, blueprint.roster, ()
        )


def _shared(block: Block) -> Iterable[Block]:
    return [block] if len(block.trees) == 1 else block.runs()


def _under_final_roster(blocks: list[Block], roster: Roster, unnamed: Array | None) -> Iterator[Block]:
    for block, end in zip(blocks, np.cumsum(list(map(len, blocks)))):
        own = slice(end - len(block), end)
        if unnamed is not None:
            yield _identities.renamed(block.replace(is_named=~unnamed[own]), roster.indices[own], roster.copies[own])
        elif np.array_equal(block.fact("index"), roster.indices[own]):
            yield block
        else:  # A format's reader numbers the episodes of a published part anew.
            yield block.replace(index=roster.indices[own])
