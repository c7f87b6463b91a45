"""The Beam sinks. Only receipts cross a shuffle; docs/architecture.md describes the four stages."""

import dataclasses
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_envlog._formats._format import Format
from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._formats.parquet._writing import ParquetFormat
from beam_envlog._formats.rlds._writing import TFRecordFormat
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._write import _folder
from beam_envlog._write._assembly import assemble
from beam_envlog._write._job import Inflow, Job, Receipt
from beam_envlog._write._layout import Shard, lay_out
from beam_envlog._write._options import Sharding
from beam_envlog._write._publishing import publish
from beam_envlog._write._staging import Stager
from beam_envlog.errors import UsageError
from beam_envlog.transforms import _flow, _metrics
from beam_envlog.transforms._operation import checked

_ANY = beam.typehints.Any
_IN_PROCESS_RUNNERS = ("Direct", "FnApi", "Prism", "Interactive")
_outputs: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # by pipeline


class _WriteEpisodes(beam.PTransform):
    def __init__(self, path: PathLike, format_: Format, sharding: Sharding, overwrite: bool) -> None:
        super().__init__()
        self._job, self._overwrite = Job(_files.locate(path), format_, sharding, "unclaimed"), overwrite

    def expand(self, episodes: Any) -> Any:
        self._job = dataclasses.replace(self._job, id=uuid.uuid4().hex)  # one transform can serve several pipelines
        job, flow, pipeline = self._job, _flow.flow_of(episodes), episodes.pipeline
        _folder.check_overlap(job.output, (folder for reading in flow.readings for folder in reading.plan.folders))
        if (place := _files.resolved(job.output)) in _outputs.setdefault(pipeline, set()):
            raise UsageError(f"{_files.shown(job.output)}: this pipeline already writes here. Choose another folder.")
        runner = type(pipeline.runner).__name__
        _folder.claim(job, self._overwrite, detached=not any(name in runner for name in _IN_PROCESS_RUNNERS))
        _outputs[pipeline].add(place)

        receipts = episodes | "Stage" >> beam.ParDo(_StageFn(job)).with_output_types(_ANY)
        start = pipeline | "Start" >> beam.Impulse()
        shards = (
            start
            | "LayOut" >> beam.FlatMap(_lay_out, job, beam.pvalue.AsIter(receipts)).with_output_types(_ANY)
            | "Spread" >> beam.Reshuffle()
            | "Assemble" >> beam.Map(_assemble, job).with_output_types(_ANY)
        )
        sides = map(beam.pvalue.AsIter, (shards, *flow.tallies))
        return pipeline | "End" >> beam.Impulse() | "Publish" >> beam.Map(_publish, job, flow.inflow(), *sides)


class WriteEpisodesToParquet(_WriteEpisodes):
    """Writes a Parquet dataset, and gives the path of its manifest. No schema is needed.

    Args:
        path: The output folder. It must be empty, unless `overwrite`.
        num_shards: Exactly this many files in each split, balanced by rows, given enough episodes.
        shard_size: Files of about this many bytes.
        shuffle: Put the episodes in a random order, the same for one `seed`. By default they are in index order.
        splits: Shares such as `{"train": 0.9, "val": 0.1}`, drawn by episode id. By default the input's splits stay.
        overwrite: Replace an earlier dataset, once the new one is whole. Other files are never deleted.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        num_shards: int | None = None,
        shard_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        splits: Mapping[str, float] | None = None,
        overwrite: bool = False,
    ) -> None:
        super().__init__(path, ParquetFormat(), Sharding(num_shards, shard_size, shuffle, seed, splits), overwrite)


class WriteEpisodesToTFRecord(_WriteEpisodes):
    """Writes an RLDS dataset that `tfds.builder_from_directory(path)` opens, and gives the path of its manifest.

    Args:
        name: The dataset's name in TFDS. By default the folder's, or its parent's in `<name>/<x.y.z>`.
        version: By default that in `<name>/<x.y.z>`, or "1.0.0".
        preset: "vla" rounds float64 to float32 and nests metadata under `episode_metadata`, for dlimp's loaders.

    The other arguments are those of `WriteEpisodesToParquet`.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        name: str | None = None,
        version: str | None = None,
        preset: str | None = None,
        num_shards: int | None = None,
        shard_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        splits: Mapping[str, float] | None = None,
        overwrite: bool = False,
    ) -> None:
        format_ = TFRecordFormat.for_folder(_files.locate(path), name, version, preset)
        super().__init__(path, format_, Sharding(num_shards, shard_size, shuffle, seed, splits), overwrite)


class _StageFn(beam.DoFn):
    def __init__(self, job: Job) -> None:
        self._job = job

    def start_bundle(self) -> None:
        self._stager = Stager(self._job)

    def process(self, episode: Any) -> None:
        self._stager.add(checked(episode))

    def finish_bundle(self) -> Iterator[Any]:
        receipts = self._stager.finish()
        _metrics.report_time()
        _metrics.count("steps_staged", sum(receipt.steps for receipt in receipts))
        yield from map(GlobalWindows.windowed_value, receipts)


def _lay_out(_: Any, job: Job, receipts: Iterable[Receipt]) -> list[Shard]:
    shards = lay_out(job, receipts)
    _metrics.progress["to assemble"] = sum(
        shard.episodes for shard in shards if len(shard.files) < len(job.format.tables)
    )
    return shards


def _assemble(shard: Shard, job: Job) -> Shard:
    assembled = assemble(job, shard, lambda count: _metrics.progress.update(assembled=count))
    _metrics.report_time()
    return assembled


def _publish(_: Any, job: Job, inflow: Inflow, shards: Iterable[Shard], *tallies: Any) -> str:
    publish(job, shards, (tally for collection in tallies for tally in collection), inflow)
    return _files.join(job.output, MANIFEST).encode(errors="backslashreplace").decode()  # Beam wants valid Unicode
