"""The third stage: writes each final file that no staged part already is."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from beam_envlog._formats._output import Outputs
from beam_envlog._formats._writer import DATA
from beam_envlog._model import _types
from beam_envlog._model._block import Block, group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._system import _meter
from beam_envlog._write import _identities, _spill
from beam_envlog._write._job import Job
from beam_envlog._write._keys import Keys
from beam_envlog._write._layout import Blueprint
from beam_envlog._write._staging import arranged

_WINDOW_BYTES = 32 << 20


def assemble(job: Job, blueprint: Blueprint, on_progress: Callable[[int], None]) -> Blueprint:
    part, schema, tables = blueprint.part, blueprint.schema, blueprint.tables
    outputs, keys = Outputs(job.new_staged_name), Keys.unpack(blueprint.keys)
    writer = job.writer.open(outputs, tables, schema, part.place if job.writer.needs_place else None)
    needed = schema if DATA in tables else schema._replace(steps=_types.NONE)

    @functools.lru_cache(maxsize=4)  # a reader may hold a row group
    def reader(number: int) -> Callable[[int, int], Iterable[Block]]:
        run = blueprint.runs[number]
        if run.frames is not None:
            return functools.partial(_spill.read_frames, run.files["spill"].location, run.frames)
        assert run.part and run.schema
        return job.writer.read_part(job.output, run.part, run.schema, DATA in tables)

    runs, slots, sizes = np.zeros((3, 0), np.int64) if blueprint.picks is None else blueprint.picks
    for start, stop in group_by_size(sizes, _WINDOW_BYTES):
        # A run is in final order, so the episodes that a window takes from it are all but neighbours.
        used, first, owners = np.unique(runs[start:stop], return_index=True, return_inverse=True)
        low, high = slots[start:stop][first], np.zeros(len(used), np.int64)
        np.maximum.at(high, owners, slots[start:stop] + 1)
        with _meter.timing("decoding"):
            read = [
                block
                for edges in zip(used.tolist(), low.tolist(), high.tolist())
                for block in reader(edges[0])(*edges[1:])
            ]
        with _meter.timing("encoding"):
            order = (np.cumsum(high - low) - high)[owners] + slots[start:stop]
            blocks = arranged([run for block in read for run in _shared(block)], order, needed)
            if blueprint.unnamed is not None:
                blocks = list(_renamed(blocks, keys.take(slice(start, stop)), blueprint.unnamed[start:stop]))
            writer.write(blocks, schema)
        on_progress(stop - start)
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
