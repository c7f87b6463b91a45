"""The Beam sinks: a transform for each format."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import apache_beam as beam

from beam_envlog._formats import _registry
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog._write import _stages
from beam_envlog._write._job import Job
from beam_envlog._write._sharding import Sharding, ShardingOptions
from beam_envlog.errors import UsageError
from beam_envlog.operations._converting._normalizing import NormalizeLater
from beam_envlog.transforms import _flow, _writing

# On these, a job ends with the process that has started it.
_ATTACHED_RUNNERS = ("Direct", "FnApi", "Prism", "Interactive", "Dask")


@dataclass(eq=False, repr=False)
class WriteEpisodes(ShardingOptions, beam.PTransform):
    """The fields are the arguments. A subclass adds those of its format."""

    _format: ClassVar[str]
    path: PathLike
    _: KW_ONLY
    overwrite: bool = False
    resume: bool = False
    append: bool = False

    def __post_init__(self) -> None:
        beam.PTransform.__init__(self)
        location, arguments = _files.locate(self.path), vars(self)
        options = {name: arguments[name] for name in _registry.output(self._format).writer_arguments}
        writer = _registry.writer(self._format, location, **options)
        self._job = Job(location, writer, Sharding.of(arguments), self.overwrite, self.resume, self.append)

    def expand(self, episodes: Any) -> Any:
        flow, pipeline = _flow.flow_of(episodes), episodes.pipeline
        runner = type(pipeline.runner).__name__
        job = self._job.started(detached=not any(name in runner for name in _ATTACHED_RUNNERS))
        if any(_files.resolved(job.output) == _files.resolved(other.output) for other in _flow.jobs.get(pipeline, ())):
            raise UsageError(f"{_files.shown(job.output)}: this pipeline already writes here. Choose another folder.")
        if not episodes.is_bounded:
            raise UsageError("A dataset is published once it is whole, so its episodes cannot come from a stream.")
        if any(isinstance(own, NormalizeLater) for own in flow.operations) and (job.resume or job.append):
            raise UsageError("With `resume=True` or `append=True`, Normalize needs its statistics in a dict or a file.")
        if flow.is_ours:
            prepared = _stages.prepare(job, flow.plan)
        else:
            prepared = _stages.prepare_for_any(job, flow.operations, flow.plans)
        _flow.jobs.setdefault(pipeline, []).append(prepared.job)
        return _writing.write(pipeline, prepared, flow, episodes)


@dataclass(eq=False, repr=False, kw_only=True)
class WriteEpisodesToParquet(WriteEpisodes):
    """Writes a Parquet dataset, and gives the path of its manifest. No schema is needed.

        episodes | WriteEpisodesToParquet("parquet", num_shards=4)

    Args:
        path: The output folder. It must be empty, unless `overwrite`.
        num_shards: Exactly this many files in each split, balanced by rows, given enough episodes.
        shard_size: Files of about this many bytes.
        shuffle: Put the episodes in a random order, the same for one `seed`. By default they are in index order.
        splits: Shares such as `{"train": 0.9, "val": 0.1}`, drawn by the episodes' keys. By default the input's stay.
        split_by: An expression to draw by instead, such as "metadata.scene" or "id". Every episode needs a value.
        overwrite: Replace an earlier dataset, once the new one is whole. Other files are never deleted.
        resume: Use the finished work of the same job that stopped. If that job did finish, do nothing.
        append: Add the episodes that the dataset lacks and follow changed lists of ids and labels, or create it.
    """

    _format = "parquet"


@dataclass(eq=False, repr=False, kw_only=True)
class WriteEpisodesToTFRecord(WriteEpisodes):
    """Writes an RLDS dataset that `tfds.builder_from_directory(path)` opens, and gives the path of its manifest.

        episodes | WriteEpisodesToTFRecord("tfds/robot/1.0.0")

    Args:
        name: The dataset's name in TFDS. By default the folder's, or its parent's in `<name>/<x.y.z>`.
        version: By default that in `<name>/<x.y.z>`, or "1.0.0".
        preset: "vla" drops filler, rounds float64 to float32 and nests metadata under `episode_metadata`, for dlimp.

    The other arguments are those of `WriteEpisodesToParquet`.
    """

    _format = "tfrecord"
    name: str | None = None
    version: str | None = None
    preset: str | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class WriteEpisodesToLeRobot(WriteEpisodes):
    """Writes a dataset that `LeRobotDataset(name, root=path)` opens, and gives the path of its manifest.

        episodes | WriteEpisodesToLeRobot("out", fps=30, video="lossless")

    Args:
        fps: Steps a second. By default the source's.
        video: "av1", "h264", "lossless", "copy" or "none". By default videos are copied, and other frames become av1.
        lerobot_version: "3.0" or "2.1". By default 3.0, unless the preset needs 2.1.
        preset: "groot" writes v2.1, with the modality.json and the statistics that GR00T reads.
        groups: For that preset, such as `{"arm": "0:6 delta", "gripper": "6:7"}`. By default the episodes' own.
        repo_id: The `name` that LeRobot will open it by, which its scores must state. By default the source's.

    The other arguments are those of `WriteEpisodesToParquet`.
    """

    _format = "lerobot"
    fps: float | None = None
    video: str | None = None
    lerobot_version: str | None = None
    preset: str | None = None
    groups: str | Mapping[str, str | tuple[int, int]] | None = None
    repo_id: str | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class WriteEpisodesToMinari(WriteEpisodes):
    """Writes a dataset that `minari.MinariDataset(f"{path}/data")` opens, and gives the path of its manifest.

        episodes | WriteEpisodesToMinari("cartpole-v0")

    The arguments are those of `WriteEpisodesToParquet`. Each split is one file, whatever they say of shards.
    """

    _format = "minari"


@dataclass(eq=False, repr=False, kw_only=True)
class WriteEpisodesToZarr(WriteEpisodes):
    """Writes a replay buffer that diffusion_policy's `ReplayBuffer` loads, and gives the path of its manifest.

        episodes | WriteEpisodesToZarr("buffer.zarr")

    The arguments are those of `WriteEpisodesToParquet`. Each split is one buffer, whatever they say of shards.
    A path that ends in .zip becomes one zip file, as UMI needs. That holds the manifest, and its own path is given.
    """

    _format = "zarr"
