"""The sink's third stage: writes each final file that no staged part already is."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

from beam_envlog._formats._format import DATA
from beam_envlog._model import _types
from beam_envlog._model._batch import Batch
from beam_envlog._system import _meter
from beam_envlog._write import _spill
from beam_envlog._write._job import Job, Receipt, arrange
from beam_envlog._write._layout import Shard
from beam_envlog._write._staging import Part


def assemble(job: Job, shard: Shard, on_progress: Callable[[int], None]) -> Shard:
    files = dict(shard.files)
    if tables := [table for table in job.format.tables if table not in files]:
        part = Part(job, shard.types, tables)
        steps_type = shard.types.steps if DATA in tables else _types.NONE

        @functools.lru_cache(maxsize=4)  # a reader may hold a row group
        def reader(number: int) -> Callable[[int, int], Iterable[Batch]]:
            return _open(job, shard.receipts[number], DATA in tables)

        for window in shard.windows:
            with _meter.timing("decoding"):
                batches = [batch for number, start, stop in window.tolist() for batch in reader(number)(start, stop)]
            with _meter.timing("encoding"):
                part.write(arrange(batches, steps_type, job.sharding), shard.types)
            on_progress(sum(map(len, batches)))
        with _meter.timing("encoding"):
            files |= part.close()
    return dataclasses.replace(shard, files=files, receipts=[], windows=[])


def _open(job: Job, receipt: Receipt, with_steps: bool) -> Callable[[int, int], Iterable[Batch]]:
    if receipt.frames is None:
        return job.format.part_reader(receipt.files, receipt.types, receipt.episodes, with_steps)
    return functools.partial(_spill.read_frames, receipt.files["spill"].location, receipt.frames)
