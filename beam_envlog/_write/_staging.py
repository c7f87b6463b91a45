"""The sink's first stage: workers write episodes where they read them, and pass on only receipts."""

import functools
from collections.abc import Iterable, Sequence

from beam_envlog._formats._format import Output, StoredFile, Types
from beam_envlog._formats._segment import BLOCK_BYTES, group_by_size
from beam_envlog._model._batch import Batch, Gatherer, metadata_type
from beam_envlog._model._episode import Episode
from beam_envlog._system import _meter
from beam_envlog._write import _spill
from beam_envlog._write._job import Job, Keys, Receipt, arrange
from beam_envlog._write._options import DEFAULT_FILE_BYTES, checked_split_name

_PART_FLUSH_BYTES = 16 << 20
_SPILL_FLUSH_BYTES = 32 << 20


def types_of(batches: Iterable[Batch]) -> Types:
    return functools.reduce(Types.union, (Types(batch.type, metadata_type(batch), batch.rows) for batch in batches))


class Part:
    """New staged files in the final format, one for each of `tables`. In a `trial` the bytes are only counted."""

    def __init__(self, job: Job, types: Types, tables: Sequence[str] | None = None, trial: bool = False) -> None:
        tables = tables or job.format.tables
        self._outputs = {table: Output(None if trial else job.new_staged_name()) for table in tables}
        self._writer = job.format.writer(self._outputs, types)
        self.write = self._writer.write

    @property
    def size(self) -> int:
        return sum(output.size for output in self._outputs.values())

    def close(self) -> dict[str, StoredFile]:
        self._writer.close()
        return {table: output.finish() for table, output in self._outputs.items()}


class _DirectWriter:
    """Writes one split in the final format, in the hope that its parts need only be renamed."""

    def __init__(self, job: Job, split: str) -> None:
        self._job, self._split = job, split
        self._part: Part | None = None
        self._types: Types | None = None
        self._keys: list[Keys] = []
        self._decoded_bytes = 0
        self._receipts: list[Receipt] = []

    def write(self, batches: list[Batch]) -> None:
        types = types_of(batches) if self._types is None else self._types.union(types_of(batches))
        batches = arrange(batches, types.steps, self._job.sharding)
        keys = Keys.of(batches)
        if self._part and (self._part.size >= DEFAULT_FILE_BYTES or not self._continues(types, keys)):
            self._close_part()
        self._part = self._part or Part(self._job, types)
        self._part.write(batches, types)
        self._types = types
        self._keys.append(keys)
        self._decoded_bytes += sum(batch.nbytes for batch in batches)

    def _continues(self, types: Types, keys: Keys) -> bool:
        assert self._types
        signature, last = self._job.format.signature, self._keys[-1]
        in_order = (last.indices[-1], last.first_steps[-1]) <= (keys.indices[0], keys.first_steps[0])
        return in_order and all(
            signature(table, types) == signature(table, self._types) for table in self._job.format.tables
        )

    def _close_part(self) -> None:
        assert self._part and self._types
        files, keys = self._part.close(), Keys.join(self._keys)
        counts = len(keys.lengths), int(keys.lengths.sum()), self._decoded_bytes, self._part.size
        self._receipts.append(Receipt(self._split, self._types, files, None, keys.pack(), *counts))
        self._part, self._keys, self._decoded_bytes = None, [], 0

    def finish(self) -> list[Receipt]:
        if self._part:
            self._close_part()
        return self._receipts


class _SpillWriter:
    """Writes one split as sorted runs, each of one type, for the layout to deal into files."""

    def __init__(self, job: Job, split: str) -> None:
        self._job, self._split = job, split
        self._ratio: float | None = None
        self._receipts: list[Receipt] = []

    def write(self, batches: list[Batch]) -> None:
        groups: dict[object, list[Batch]] = {}
        for batch in batches:
            groups.setdefault((batch.type, batch.rows), []).append(batch)
        output, runs = Output(self._job.new_staged_name()), []
        for group in groups.values():
            run = arrange(group, group[0].type, self._job.sharding)
            runs.append((run, _spill.write_frames(output, run)))
        files = {"spill": output.finish()}
        if self._ratio is None:
            self._ratio = 0 if self._job.sharding.num_shards else self._measure(batches)
        for run, frames in runs:
            keys, size = Keys.of(run), sum(batch.nbytes for batch in run)
            counts = len(keys.lengths), int(keys.lengths.sum()), size, size * self._ratio
            self._receipts.append(Receipt(self._split, types_of(run), files, frames, keys.pack(), *counts))

    def _measure(self, batches: list[Batch]) -> float:
        """Stored bytes per decoded byte, from a sample that is encoded and thrown away."""
        sample = batches[: next(group_by_size([batch.nbytes for batch in batches], BLOCK_BYTES))[1]]
        types = types_of(sample)
        part = Part(self._job, types, trial=True)
        part.write(arrange(sample, types.steps, self._job.sharding), types)
        part.close()
        return part.size / sum(batch.nbytes for batch in sample)

    def finish(self) -> list[Receipt]:
        return self._receipts


class Stager:
    """Stages one bundle's episodes."""

    def __init__(self, job: Job) -> None:
        self._job, self._split_of = job, job.sharding.split_of
        self._regroups = job.sharding.regroups
        self._limit = _SPILL_FLUSH_BYTES if self._regroups else _PART_FLUSH_BYTES
        self._gatherers: dict[str, Gatherer] = {}
        self._writers: dict[str, _DirectWriter | _SpillWriter] = {}
        self._receipts: list[Receipt] = []
        self._run: object = None

    def add(self, episode: Episode) -> None:
        origin = episode._origin
        if origin and origin[0] is not self._run:
            self._run = origin[0]
            if not self._regroups:  # another worker may hold the episodes in between
                self.finish()
        split = self._split_of(episode)
        gatherer = self._gatherers.get(split)
        if gatherer is None:
            gatherer = self._gatherers[checked_split_name(split)] = Gatherer()
            self._writers[split] = (_SpillWriter if self._regroups else _DirectWriter)(self._job, split)
        gatherer.add(episode)
        if gatherer.nbytes >= self._limit:
            self._flush(split)

    def _flush(self, split: str) -> None:
        with _meter.timing("encoding"):
            if batches := self._gatherers[split].take():
                self._writers[split].write(batches)

    def finish(self) -> list[Receipt]:
        for split, writer in self._writers.items():
            self._flush(split)
            with _meter.timing("encoding"):
                self._receipts += writer.finish()
        self._gatherers, self._writers = {}, {}
        return self._receipts
