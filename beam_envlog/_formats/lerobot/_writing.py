"""The LeRobot output format."""

import json
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._manifest import json_bytes
from beam_envlog._formats._output import Outputs
from beam_envlog._formats._shared import _sidecar
from beam_envlog._formats._writer import DATA, Part, PartWriter, Place, Writer
from beam_envlog._formats.lerobot import _card, _features, _layouts, _parts, _statistics
from beam_envlog._formats.lerobot._arranging import Arrange, Sources, one_rate
from beam_envlog._formats.lerobot._features import TASK, TASK_INDEX, Feature
from beam_envlog._formats.lerobot._layouts import CHUNK_FILES, LAYOUTS
from beam_envlog._formats.lerobot._packing import PackPictures
from beam_envlog._model import _columns, _tree
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import UsageError
from beam_envlog.operations._step import Step
from beam_envlog.operations._thinning import DropFiller

_FPS_RANGE = (0.001, 1000)  # At a faster rate, frames would be nearer than ten times LeRobot's tolerance.
# LeRobot reads its tasks with pandas, and wants their text as the index.
_PANDAS_COLUMNS = [
    {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
    for name, kind, dtype in ((TASK_INDEX, "int64", "int64"), (TASK, "unicode", "object"))
]


@dataclass(frozen=True)
class LeRobotWriter(Writer):
    fps: float | None = None
    video: str | None = None
    lerobot_version: str = "3.0"
    sources: Sources = field(default_factory=Sources)
    name = "lerobot"
    needs_place = refuses_some_schemas = True
    part_bytes = _parts.VIDEO_FILE_BYTES

    @classmethod
    def create(cls, location: str, fps: float | None = None, **options: Any) -> Self:
        if fps is not None and not _FPS_RANGE[0] <= fps <= _FPS_RANGE[1]:
            raise UsageError(f"`fps=` must be between {_FPS_RANGE[0]} and {_FPS_RANGE[1]:,}, not {fps}.")
        return cls(fps and float(fps), **options)

    def for_sources(self, meaning: Legend) -> Self:
        return replace(self, sources=Sources.of(meaning))

    def steps(self) -> Sequence[Step]:
        return DropFiller(), Arrange(self.fps, self.sources), PackPictures(self.video)

    def _rate(self, schema: Schema) -> float:
        """A dataset without episodes has the given rate, or any."""
        return one_rate(schema.legend.values("fps")) if schema.legend.note(TASK_INDEX).labels else self.fps or 1.0

    def check(self, schema: Schema) -> None:
        _features.features_of(schema.steps)
        if schema.legend.values("fps"):
            self._rate(schema)

    def tables(self, schema: Schema) -> tuple[str, ...]:
        has_videos = any(feature.dtype == VIDEO for feature in _features.features_of(schema.steps))
        return (DATA, *["videos"] * has_videos, "meta", _sidecar.TABLE)

    def signature(self, table: str, schema: Schema, place: Place | None) -> Hashable:
        assert place
        features = tuple((feature.key, feature.dtype, feature.shape) for feature in _features.features_of(schema.steps))
        return features, place.serial, place.first_episode, place.first_row, _sidecar.signature(schema)

    def open(self, outputs: Outputs, tables: Sequence[str], schema: Schema, place: Place | None) -> PartWriter:
        assert place
        return _parts.LeRobotPart(outputs, schema, place, self.lerobot_version, self._rate(schema))

    def path(self, key: str, place: Place) -> str:
        return _layouts.own_file(place.serial, "episodes.parquet") if key == _sidecar.TABLE else key

    @staticmethod
    def claims(path: str) -> bool:
        return bool(
            re.fullmatch(
                r"(data|meta/episodes)/[^/]+/[^/]+\.parquet|meta/(info|stats)\.json|meta/(tasks|episodes)\w*\.(jsonl|parquet)",
                path,
            )
        )

    def describe(
        self, folder: str, schema: Schema, parts: Sequence[Part], manifest: dict[str, Any]
    ) -> dict[str, bytes]:
        features, tasks = _features.features_of(schema.steps), schema.legend.note(TASK_INDEX).labels
        codecs = {
            key: sorted({tuple(codec) for part in parts for codec in part.summary[key]}) for key in parts[0].summary
        }
        for key in (key for key, own in codecs.items() if len({codec for codec, _ in own}) > 1):
            manifest["warnings"].append(
                f"The videos of {key} were copied in several codecs, each in files of its own. LeRobot reads them, but "
                "does not merge such a dataset. `video='av1'` encodes them alike."
            )
        info, totals = self._info(schema, parts, codecs), _statistics.Totals()

        def of_each_part(name: str) -> Iterator[bytes]:
            staged = (part.files[_layouts.own_file(part.place.serial, name)].location for part in parts)
            return _files.ahead(_files.read, staged)

        for content in of_each_part(_parts.TOTALS):
            totals.add_bytes(content, (feature.key for feature in features))
        files = {
            _layouts.INFO: json_bytes(info),
            _layouts.STATISTICS: json_bytes(totals.to_json()),
            _layouts.CARD: _card.render(schema.legend, info).encode(errors="backslashreplace"),
        }
        if self.lerobot_version == "3.0":
            return files | {_layouts.TASK_TABLE: _task_table(tasks)}
        lines = [line for content in of_each_part(_parts.LINES) for line in content.splitlines(keepends=True)]
        listed = "".join(json.dumps({TASK_INDEX: number, TASK: task}) + "\n" for number, task in enumerate(tasks))
        return files | {
            _layouts.EPISODE_LINES: b"".join(lines[::2]),
            _layouts.STATISTICS_LINES: b"".join(lines[1::2]),
            _layouts.TASK_LINES: listed.encode(),
        }

    def _info(self, schema: Schema, parts: Sequence[Part], codecs: dict[str, Any]) -> dict[str, Any]:
        rate, layout, episodes = self._rate(schema), LAYOUTS[self.lerobot_version], sum(part.episodes for part in parts)
        fps = int(rate) if rate.is_integer() else rate
        splits: dict[str, list[int]] = {}
        for part in parts:
            splits.setdefault(part.place.split, [part.place.first_episode, 0])[1] = (
                part.place.first_episode + part.episodes
            )
        if self.lerobot_version == "3.0":
            sizes = {"data_files_size_in_mb": 100, "video_files_size_in_mb": _parts.VIDEO_FILE_BYTES >> 20}
        else:
            sizes = {"total_videos": episodes * len(codecs), "total_chunks": math.ceil(episodes / CHUNK_FILES)}
        return {
            "codebase_version": f"v{self.lerobot_version}",
            "robot_type": ", ".join(schema.legend.values("robot_type")) or None,
            "fps": fps,
            "total_episodes": episodes,
            "total_frames": sum(part.steps for part in parts),
            "total_tasks": len(schema.legend.note(TASK_INDEX).labels),
            "chunks_size": CHUNK_FILES,
            **sizes,
            "splits": {name: f"{start}:{stop}" for name, (start, stop) in splits.items()},
            "data_path": layout.data,
            "video_path": layout.video if codecs else None,
            "features": {
                f.key: self._described(f, schema, fps, codecs.get(f.key)) for f in _features.features_of(schema.steps)
            },
        }

    def _described(self, feature: Feature, schema: Schema, fps: float, codecs: Any) -> dict[str, Any]:
        names = schema.legend.note(_tree.name_of(feature.path)).dimensions or ()
        described: dict[str, Any] = {
            "dtype": feature.dtype,
            "shape": list(feature.shape),
            "names": list(names) if (len(names),) == feature.shape else None,
        }
        if feature.leaf.kind == "image":
            described["names"] = ["height", "width", "channels"]
        if codecs:
            video = dict(
                zip(("height", "width", "channels", "codec", "pix_fmt", "fps"), (*feature.shape, *codecs[0], fps))
            )
            depth = "is_depth_map" if self.lerobot_version == "3.0" else "video.is_depth_map"
            described["info"] = {f"video.{name}": value for name, value in video.items()} | {
                depth: False,
                "has_audio": False,
            }
        return described


def _task_table(tasks: Sequence[str]) -> bytes:
    table = _parts.table_of({TASK_INDEX: np.arange(len(tasks)), TASK: _columns.object_array(tasks)})
    described = {"index_columns": [TASK], "column_indexes": [], "columns": _PANDAS_COLUMNS}
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata({"pandas": json.dumps(described)}), sink)
    return bytes(sink.getvalue())
