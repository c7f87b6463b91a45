"""The Beam sinks: a transform for each format."""

import weakref
from collections.abc import Mapping
from typing import Any

import apache_beam as beam

from beam_envlog._formats import _registry
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._write import _stages
from beam_envlog._write._job import Job
from beam_envlog._write.layout._sharding import Sharding
from beam_envlog.errors import UsageError
from beam_envlog.transforms import _flow, _writing

_IN_PROCESS_RUNNERS = ("Direct", "FnApi", "Prism", "Interactive")
jobs: weakref.WeakKeyDictionary[Any, list[Job]] = weakref.WeakKeyDictionary()  # by pipeline


class WriteEpisodes(beam.PTransform):
    def __init__(
        self,
        path: PathLike,
        format: str,
        options: Mapping[str, Any],
        *,
        overwrite: bool = False,
        resume: bool = False,
        append: bool = False,
        **sharding: Any,
    ) -> None:
        super().__init__()
        location = _files.locate(path)
        writer = _registry.writer(format, location, **options)
        self._job = Job(location, writer, Sharding(**sharding), overwrite, resume, append)

    def expand(self, episodes: Any) -> Any:
        flow, pipeline = _flow.flow_of(episodes), episodes.pipeline
        runner = type(pipeline.runner).__name__
        job = self._job.started(detached=not any(name in runner for name in _IN_PROCESS_RUNNERS))
        if any(_files.resolved(job.output) == _files.resolved(other.output) for other in jobs.get(pipeline, ())):
            raise UsageError(f"{_files.shown(job.output)}: this pipeline already writes here. Choose another folder.")
        if not episodes.is_bounded:
            raise UsageError("A dataset is published once it is whole, so its episodes cannot come from a stream.")
        if any(step.awaits_side_data and not step.compares_episodes for step in flow.steps) and (
            job.resume or job.append
        ):
            raise UsageError("With `resume=True` or `append=True`, Normalize needs its statistics in a dict or a file.")
        if flow.is_ours:
            prepared = _stages.prepare(job, flow.job_input)
        else:
            prepared = _stages.prepare_for_any(job, flow.steps, flow.job_inputs)
        jobs.setdefault(pipeline, []).append(prepared.job)
        return _writing.write(pipeline, prepared, flow, episodes)


class WriteEpisodesToParquet(WriteEpisodes):
    """Writes a Parquet dataset, and gives the path of its manifest. No schema is needed.

        episodes | WriteEpisodesToParquet("parquet", num_shards=4)

    Args:
        path: The output folder. It must be empty, unless `overwrite`.
        num_shards: Exactly this many files in each split, balanced by rows, given enough episodes.
        shard_size: Files of about this many bytes.
        shuffle: Put the episodes in a random order, the same for one `seed`. By default they are in index order.
        splits: Shares such as `{"train": 0.9, "val": 0.1}`, drawn by episode id. By default the input's splits stay.
        overwrite: Replace an earlier dataset, once the new one is whole. Other files are never deleted.
        resume: Use the finished work of the same job that stopped. If that job did finish, do nothing.
        append: Add the episodes that the dataset lacks, or create it.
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
        resume: bool = False,
        append: bool = False,
    ) -> None:
        sharding = Sharding(num_shards, shard_size, shuffle, seed, splits)
        super().__init__(path, "parquet", {}, **vars(sharding), overwrite=overwrite, resume=resume, append=append)


class WriteEpisodesToTFRecord(WriteEpisodes):
    """Writes an RLDS dataset that `tfds.builder_from_directory(path)` opens, and gives the path of its manifest.

        episodes | WriteEpisodesToTFRecord("tfds/robot/1.0.0")

    Args:
        name: The dataset's name in TFDS. By default the folder's, or its parent's in `<name>/<x.y.z>`.
        version: By default that in `<name>/<x.y.z>`, or "1.0.0".
        preset: "vla" drops filler, rounds float64 to float32 and nests metadata under `episode_metadata`, for dlimp.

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
        resume: bool = False,
        append: bool = False,
    ) -> None:
        options = {"name": name, "version": version, "preset": preset}
        sharding = Sharding(num_shards, shard_size, shuffle, seed, splits)
        super().__init__(path, "tfrecord", options, **vars(sharding), overwrite=overwrite, resume=resume, append=append)


class WriteEpisodesToLeRobot(WriteEpisodes):
    """Writes a dataset that `LeRobotDataset(name, root=path)` opens, and gives the path of its manifest.

        episodes | WriteEpisodesToLeRobot("out", fps=10, video="lossless")

    Args:
        fps: Steps a second. By default the source's.
        video: "av1", "h264", "lossless", "copy" or "none". By default videos are copied, and other frames become av1.
        lerobot_version: "3.0" or "2.1".
        options: The other arguments of `WriteEpisodesToParquet`.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        fps: float | None = None,
        video: str | None = None,
        lerobot_version: str = "3.0",
        **options: Any,
    ) -> None:
        super().__init__(path, "lerobot", {"fps": fps, "video": video, "lerobot_version": lerobot_version}, **options)


class WriteEpisodesToMinari(WriteEpisodes):
    """Writes a dataset that `minari.MinariDataset(f"{path}/data")` opens, and gives the path of its manifest.

        episodes | WriteEpisodesToMinari("cartpole-v0")

    Args:
        options: The arguments of `WriteEpisodesToParquet`. Each split is one file, whatever they say of shards.
    """

    def __init__(self, path: PathLike, **options: Any) -> None:
        super().__init__(path, "minari", {}, **options)
