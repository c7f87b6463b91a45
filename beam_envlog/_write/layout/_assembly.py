"""The third stage: writes each final file that no staged part already is."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from beam_envlog._formats._output import Outputs
from beam_envlog._formats._writer import DATA
from beam_envlog._model import _types
from beam_envlog._model._block import Block, group_by_size, merge
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._system import _meter
from beam_envlog._write._job import Job
from beam_envlog._write.layout import _identities
from beam_envlog._write.layout._addresses import Addresses
from beam_envlog._write.layout._keys import Keys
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


def _read(job: Job, addresses: Addresses, schema: Schema, with_steps: bool) -> Iterator[list[Block]]:
    spills, needed = addresses.spills, schema if with_steps else schema._replace(steps=_types.NONE)

    @functools.lru_cache(maxsize=4)  # a reader may hold a row group
    def reader(source: int) -> Callable[[int, int], Iterable[Block]]:
        return job.writer.read_part(job.output, *addresses.parts[source], with_steps)

    def blocks(source: int, wanted: list[list[int]]) -> Iterable[Block]:
        if source < len(addresses.parts):
            return reader(source)(*wanted[0][2:])
        return _spill.read_frames(spills[source - len(addresses.parts)], wanted)

    for start, stop in group_by_size(addresses.sizes, _WINDOW_BYTES):
        # A source is in final order, so the episodes that a window takes from it are all but neighbours.
        sources, starts, ends, slots = (values[start:stop] for values in addresses[2:6])
        _, first, owners = np.unique(sources << 40 | starts, return_index=True, return_inverse=True)
        low, high = slots[first], np.zeros(len(first), np.int64)
        np.maximum.at(high, owners, slots + 1)
        frames = np.stack([sources[first], starts[first], ends[first], low, high], axis=1).tolist()
        with _meter.timing("decoding"):
            by_source = itertools.groupby(frames, lambda frame: frame[0])
            read = [block for source, own in by_source for block in blocks(source, [frame[1:] for frame in own])]
        with _meter.timing("encoding"):
            order = (np.cumsum(high - low) - high)[owners] + slots
            window = arranged([run for block in read for run in _shared(block)], order, needed)
        del read
        yield window


def assemble(job: Job, blueprint: Blueprint, windows: Windows, on_progress: Callable[[int], None]) -> Blueprint:
    part, schema, outputs = blueprint.part, blueprint.schema, Outputs(job.new_staged_name)
    writer = job.writer.open(outputs, blueprint.tables, schema, part.place if job.writer.needs_place else None)
    keys, done = None if blueprint.unnamed is None else Keys.unpack(blueprint.keys), 0
    for blocks in windows:
        own = slice(done, done := done + sum(map(len, blocks)))
        with _meter.timing("encoding"):
            if keys and blueprint.unnamed is not None:
                blocks = list(_renamed(blocks, keys.take(own), blueprint.unnamed[own]))
            writer.write(blocks, schema)
        on_progress(own.stop - own.start)
    with _meter.timing("encoding"):
        summary = writer.close()
        return Blueprint(
            part._replace(files=part.files | outputs.finish(), summary=summary), schema, blueprint.keys, ()
        )


def _shared(block: Block) -> Iterable[Block]:
    return [block] if len(block.trees) == 1 else block.runs()


def _renamed(blocks: list[Block], keys: Keys, unnamed: Array) -> Iterable[Block]:
    for block, end in zip(blocks, np.cumsum(list(map(len, blocks)))):
        own = slice(end - len(block), end)
        yield _identities.renamed(block.replace(is_named=~unnamed[own]), keys.indices[own], keys.copies[own])
