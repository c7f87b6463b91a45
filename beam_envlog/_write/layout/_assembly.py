"""The third stage: writes each final file that no staged part already is."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._output import Outputs
from beam_envlog._formats._writer import DATA
from beam_envlog._model import _types
from beam_envlog._model._block import Block, group_by_size, merge
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._system import _meter
from beam_envlog._write._job import Job
from beam_envlog._write._roster import Roster
from beam_envlog._write.layout import _identities, _patches, _published
from beam_envlog._write.layout._addresses import Addresses
from beam_envlog._write.layout._layout import Blueprint, Renaming
from beam_envlog._write.staging import _spill
from beam_envlog._write.staging._staging import arranged

_WINDOW_BYTES = 32 << 20
Windows = Iterable[list[Block]]


def windows_of(job: Job, blueprints: Sequence[Blueprint]) -> list[Windows]:
    """The episodes of each, in order and a few megabytes at a time. Several must be small, and are read together."""
    first, addresses = blueprints[0], [blueprint.addresses for blueprint in blueprints if blueprint.addresses]
    if first.revision:
        blocks = first.revision.read()
        return [(arranged([own], np.arange(len(own)), _with_labels_of([own], first.schema)) for own in blocks)]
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

    A holder is mostly in final order, so the episodes that are wanted of one frame are all but neighbours.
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
        return _published.reader(job, *parts[holder], with_steps)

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
            window = arranged([run for block in read for run in _shared(block)], order, _with_labels_of(read, needed))
        del read
        yield window


def _with_labels_of(blocks: Sequence[Block], schema: Schema) -> Schema:
    """Episodes that are about to be left out or patched may have labels that the dataset loses. Those come last."""
    legend = schema.legend
    for own in {id(block.legend): block.legend for block in blocks}.values():
        for name, note in own.notes:
            if note.labels and not set(known := legend.note(name).labels).issuperset(note.labels):
                labels = tuple(dict.fromkeys([*known, *note.labels]))
                legend = legend.with_notes({name: legend.note(name)._replace(labels=labels)})
    return schema._replace(legend=legend)


def _patched(job: Job, blueprint: Blueprint, windows: Windows) -> Windows:
    if (patching := blueprint.patching) is None:
        yield from windows
        return
    schema, first = _patches.without(blueprint.schema, patching.unchanged), 0
    for blocks in windows:
        window = []
        for block in blocks:
            own = slice(*patching.slots.searchsorted([first, first + len(block)]))
            addresses = patching.addresses._replace(episodes=patching.addresses.episodes[own])
            patches = [patch for read in _read(job, addresses, schema, True) for patch in read]
            slots, first = patching.slots[own] - first, first + len(block)
            window.append(_patches.applied(block, slots, merge(patches, schema.steps)) if patches else block)
        yield window


def assemble(job: Job, blueprint: Blueprint, windows: Windows, on_progress: Callable[[int], None]) -> Blueprint:
    part, schema, outputs = blueprint.part, blueprint.schema, Outputs(job.new_staged_name)
    if blueprint.revision:
        writer = blueprint.revision.open(outputs, schema)
    else:
        writer = job.writer.open(outputs, blueprint.tables, schema, part.place if job.needs_places else None)
    roster, done = Roster.unpack(blueprint.roster), 0
    for blocks in _patched(job, blueprint, windows):
        own = slice(done, done + sum(map(len, blocks)))
        with _meter.timing("encoding"):
            blocks = list(map(job.with_stored_sources, blocks))
            writer.write(list(_under_final_roster(blocks, roster, blueprint.renaming, done)), schema)
        on_progress(own.stop - own.start)
        done = own.stop
    with _meter.timing("encoding"):
        summary = writer.close()
        return Blueprint(
            part._replace(files=part.files | outputs.finish(), summary=summary), schema, blueprint.roster, ()
        )


def _shared(block: Block) -> Iterable[Block]:
    return [block] if len(block.trees) == 1 else block.runs()


def _under_final_roster(blocks: list[Block], roster: Roster, renaming: Renaming | None, first: int) -> Iterator[Block]:
    for block, end in zip(blocks, first + np.cumsum(list(map(len, blocks)))):
        own = slice(end - len(block), end)
        if renaming:
            ids = [renaming.ids.get(slot, name) for slot, name in enumerate(block.values("id"), own.start)]
            named = block.replace(id=ids, is_named=~renaming.unnamed[own])
            yield _identities.renamed(named, roster.indices[own], roster.copies[own])
        elif np.array_equal(block.fact("index"), roster.indices[own]):
            yield block
        else:  # A format's reader numbers the episodes of a published part anew.
            yield block.replace(index=roster.indices[own])
