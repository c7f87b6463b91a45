"""The first stage: workers write episodes where they read them, and pass on only receipts."""

from collections.abc import Callable, Sequence

import numpy as np

from beam_envlog._formats._output import Output, Outputs
from beam_envlog._model import _episode_keys, _naming, _schema, _streams, _tree, _types
from beam_envlog._model._block import BLOCK_BYTES, Block, group_by_size, merge
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode
from beam_envlog._model._gathering import Gatherer
from beam_envlog._model._schema import Schema
from beam_envlog._passes import _dimensions, _recording
from beam_envlog._passes._loop import Loop
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _meter
from beam_envlog._write._job import Job, Receipt, Staged
from beam_envlog._write._packing import HEADING
from beam_envlog._write._roster import Roster
from beam_envlog._write.staging import _spill
from beam_envlog.operations._operation import Operation

_PART_FLUSH_BYTES = 16 << 20
_SPILL_FLUSH_BYTES = 32 << 20
_LARGE_EPISODE_BYTES = 256 << 10
_BYTES_PER_BLOCK = 8192  # The objects around a block's arrays take about this much.
_MOST_LOOSE_BLOCKS = 16


def arranged(blocks: Sequence[Block], order: Array, schema: Schema) -> list[Block]:
    """Brings episodes to one schema and into an order, copying only where that is quicker."""
    blocks = [_naming.aligned(block, schema.legend) for block in blocks]
    if np.array_equal(order, np.arange(sum(map(len, blocks)))) and len(blocks) <= _MOST_LOOSE_BLOCKS:
        return [block.conformed(schema.steps) for block in blocks]
    if sum(block.nbytes for block in blocks) < _LARGE_EPISODE_BYTES * len(order):
        return [merge(blocks, schema.steps).reorder(order)]
    singles = [(block, slot) for block in blocks for slot in range(len(block))]
    return [block.reorder(np.array([slot])).conformed(schema.steps) for block, slot in map(singles.__getitem__, order)]


def _sorted(job: Job, blocks: Sequence[Block], schema: Schema) -> tuple[list[Block], Roster]:
    roster = Roster.of(blocks)
    order = job.sharding.order(roster)
    return arranged(blocks, order, schema), roster.take(order)


class _DirectWriter:
    """Writes one split in the final format, in the hope that its parts need only be renamed."""

    def __init__(self, job: Job, split: str) -> None:
        self._job, self._split = job, split
        self._schema: Schema | None = None
        self._rosters: list[Roster] = []  # These are of the part that is open.
        self._receipts: list[Receipt] = []

    def write(self, blocks: list[Block]) -> None:
        schema = _schema.union_of(filter(None, [self._schema, *(block.schema for block in blocks)]))
        size, writer = sum(block.nbytes for block in blocks), self._job.writer
        blocks, roster = _sorted(self._job, blocks, schema)
        if self._rosters and (self._outputs.size >= writer.part_bytes or not self._continues(schema, roster)):
            self.finish()
        if not self._rosters:
            self._outputs: Outputs = Outputs(self._job.new_staged_name)
            self._part, self._decoded_bytes = writer.open(self._outputs, writer.tables(schema), schema, None), 0
        self._part.write(blocks, schema)
        self._schema = schema
        self._rosters.append(roster)
        self._decoded_bytes += size

    def _continues(self, schema: Schema, roster: Roster) -> bool:
        assert self._schema
        writer = self._job.writer
        return self._rosters[-1].rank(-1) <= roster.rank(0) and all(
            writer.signature(table, schema, None) == writer.signature(table, self._schema, None)
            for table in writer.tables(schema)
        )

    def finish(self) -> list[Receipt]:
        if self._rosters:
            assert self._schema
            summary, roster = self._part.close(), Roster.join(self._rosters)
            counts = len(roster.lengths), int(roster.lengths.sum()), self._decoded_bytes, self._outputs.size
            files, self._rosters = self._outputs.finish(), []
            self._receipts.append(
                Receipt(self._split, self._schema, files, None, roster.pack(), *counts, None, summary)
            )
        return self._receipts


class _SpillWriter:
    """Writes one split as sorted runs, each of one type, for the layout to deal into files."""

    def __init__(self, job: Job, split: str) -> None:
        self._job, self._split = job, split
        self._ratio: float | None = None
        self._receipts: list[Receipt] = []

    def write(self, blocks: list[Block]) -> None:
        groups: dict[object, list[Block]] = {}
        for block in blocks:
            groups.setdefault((block.type, block.legend.rows), []).append(block)
        output, runs = Output(self._job.new_staged_name()), []
        output.write(HEADING)
        for group in groups.values():
            schema, size = _schema.union_of(block.schema for block in group), sum(block.nbytes for block in group)
            run, roster = _sorted(self._job, group, schema)
            runs.append((schema, roster, size, _spill.write_frames(output, run)))
        files = {"spill": output.finish()}
        if self._job.needs_places or self._job.sharding.num_shards:
            self._ratio = output.size / sum(size for _, _, size, _ in runs)
        self._ratio = self._ratio or self._measure(blocks)
        for schema, roster, size, frames in runs:
            counts = len(roster.lengths), int(roster.lengths.sum()), size, size * self._ratio
            self._receipts.append(Receipt(self._split, schema, files, frames, roster.pack(), *counts))

    def _measure(self, blocks: list[Block]) -> float:
        """Stored bytes per decoded byte, from a sample that is encoded and thrown away."""
        sample = blocks[: next(group_by_size([block.nbytes for block in blocks], BLOCK_BYTES))[1]]
        schema, outputs, writer = _schema.union_of(block.schema for block in sample), Outputs(None), self._job.writer
        part = writer.open(outputs, writer.tables(schema), schema, None)
        part.write(_sorted(self._job, sample, schema)[0], schema)
        part.close()
        return outputs.size / sum(block.nbytes for block in sample)

    def finish(self) -> list[Receipt]:
        return self._receipts


class Stager:
    """Stages the episodes of one range, or of one bundle."""

    def __init__(self, job: Job, tally: Tally) -> None:
        self._job, self._tally = job, tally
        self._limit = _SPILL_FLUSH_BYTES if job.spills else _PART_FLUSH_BYTES
        self._pending: dict[str, list[Block]] = {}
        self._sizes: dict[str, int] = {}
        self._writers: dict[str, _DirectWriter | _SpillWriter] = {}
        self._receipts: list[Receipt] = []
        self._range_start: int | None = None

    def add(self, block: Block) -> None:
        if block.range_start not in (None, self._range_start):
            self._range_start = block.range_start
            if not self._job.spills:  # Another worker may hold the episodes in between.
                self.finish()
        block = _episode_keys.settled(block.load())
        with _meter.timing("encoding"):
            for split, own in self._job.sharding.by_split(block):
                groups = [group.compacted() for group in own.groups()]
                self._note(groups)
                groups = list(map(self._job.with_stored_sources, groups))
                self._pending.setdefault(split, []).extend(groups)
                self._sizes[split] = self._sizes.get(split, 0) + sum(g.nbytes + _BYTES_PER_BLOCK for g in groups)
                if self._sizes[split] >= self._limit:
                    self._flush(split)

    def _note(self, blocks: list[Block]) -> None:
        for block in blocks:
            fillers = int(block.fact("has_filler").sum())
            self._tally.fillers.update({True: fillers, False: len(block) - fillers})
            _dimensions.note(self._tally, block)
            if isinstance(sample := block.fact("metadata")[0], dict) and _streams.CUT_TIME in sample:
                firsts = block.fact("metadata")[block.fact("first_step") <= 0]
                self._tally.counts.update(filter(None, map(_streams.great_loss, firsts)))
            for path, leaf in _types.leaf_types(block.type):
                if None not in leaf.shape and leaf.kind != "json":
                    sources = self._tally.shapes.setdefault((_tree.name_of(path), str(list(leaf.shape))), set())
                    sources.update(block.values("source")[:1] if len(sources) < 2 else ())

    def _flush(self, split: str) -> None:
        if split not in self._writers:
            self._writers[split] = (_SpillWriter if self._job.spills else _DirectWriter)(self._job, split)
        del self._sizes[split]
        self._writers[split].write(self._pending.pop(split))

    def finish(self) -> Staged:
        with _meter.timing("encoding"):
            for split in list(self._pending):
                self._flush(split)
            self._receipts += [receipt for writer in self._writers.values() for receipt in writer.finish()]
        self._writers = {}
        return Staged(self._receipts, self._tally)


class EpisodeStager:
    """The `operations` follow `earlier_steps` others in the job. `prepare` gets each block before they do."""

    def __init__(
        self,
        job: Job,
        operations: Sequence[Operation],
        earlier_operations: int,
        prepare: Callable[[Block], Block] = lambda block: block,
    ) -> None:
        tally, self._is_append = Tally(), bool(job.extends)
        self._gatherer, self._prepare, self._stager = Gatherer(), prepare, Stager(job, tally)
        self._loop = Loop(operations, tally, first_position=earlier_operations)

    def add(self, episode: Episode) -> None:
        self._stage(self._gatherer.add(episode))

    def finish(self) -> Staged:
        self._stage(self._gatherer.finish())
        return self._stager.finish()

    def _stage(self, blocks: list[Block]) -> None:
        for block in blocks:
            block = _episode_keys.settled(self._prepare(block))
            self._loop.tally.entries.append(_recording.of_arrivals(block, is_thorough=self._is_append))
            for result in self._loop.run(block):
                self._stager.add(result)
