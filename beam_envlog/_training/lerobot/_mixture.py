"""What a LeRobot copy of some episodes would hold, without that copy: its `meta` folder, and its rows."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._manifest import describe_logs, json_bytes
from beam_envlog._formats._writer import Part, Place
from beam_envlog._formats.lerobot import _features, _layouts, _statistics, _texts
from beam_envlog._formats.lerobot._features import TASK_INDEX, Feature
from beam_envlog._formats.lerobot.writing import _cameras, _info, _parts, _vectors
from beam_envlog._formats.lerobot.writing._arranging import one_rate
from beam_envlog._formats.lerobot.writing._writer import LeRobotWriter, about_stacks
from beam_envlog._model import _columns, _images, _naming, _roles, _schema, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._legend import TIMESTAMP, Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf, Type
from beam_envlog._passes import _dimensions
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._results import Results
from beam_envlog._system import _files, _machine
from beam_envlog._training import _fields
from beam_envlog._training._choosing import Picking
from beam_envlog._training._fields import PAD_SUFFIX
from beam_envlog._training._normalizing import numbers_of
from beam_envlog._training._results import prepared
from beam_envlog._training._samples import Samples
from beam_envlog._training._stepping import Stepping
from beam_envlog._training._weights import Weights
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import UsageError
from beam_envlog.operations._operation import Edit, Uses

STORAGE_FORMAT = "beam_envlog"
_COUNTERS = (TIMESTAMP, "frame_index", "episode_index", "index")  # These follow from a row's place alone.
_FEW_EPISODES = 32
_USUAL_CODEC = ("av1", "yuv420p")


@dataclass(frozen=True)
class _Renumber(Edit):
    """Gives tasks and other labels the numbers that they have in the whole dataset."""

    is_implied = ignores_pictures = True
    target: Legend

    @property
    def description(self) -> str:
        return "number the tasks"

    @property
    def uses(self) -> Uses:
        return Uses()

    def edit(self, block: Block) -> Block:
        return _naming.aligned(block, self.target)


def _as_written(run: Block) -> Schema:
    """With the types that the writer would give the pictures, which here are only referred to."""
    roles, columns = _roles.of(run), run.columns

    def written(type_: Type, path: Path) -> Type:
        if isinstance(type_, _types.Struct):
            return _types.struct({key: written(own, (*path, key)) for key, own in type_.fields}, type_.is_tuple)
        role, column = roles.get(name := _tree.name_of(path)), _tree.get(columns, path)
        if (form := _cameras.form_of(role, column, run.legend.note(name))) == "array":
            return Leaf("number", type_.shape, type_.seen, type_.nullable) if type_.kind == "image" else type_
        is_video = form == "picture" and role == _roles.CAMERA and type_.shape[2:] in ((), (1,), (3,))
        return Leaf("image", type_.shape, type_.seen, type_.nullable, encoding=VIDEO if is_video else "png")

    return Schema(written(run.type, ()), _types.NONE, run.legend)


def _refuse_lacking(whole: Schema, sources: Mapping[Schema, str]) -> None:
    """The writer would refuse this too, but without naming the sources."""
    keys = {feature.key for own in sources for feature in _features.features_of(own)}
    for path, leaf in _types.leaf_types(whole.steps):
        has = {_tree.name_of(path) in dict(own.leaves()): source for own, source in sources.items()}
        if leaf.nullable and len(has) > 1 and _features.key_of(path) in keys:
            raise UsageError(
                f"{has[True]} has {_features.key_of(path)} and {has[False]} has not, and a policy needs the same "
                "features from all. Choose them with `select=` or `drop=`, or use `rename=` or `fill=`."
            )


class Mixture:
    """The episodes that are trained on, after their operations and the writer's. It can be pickled."""

    def __init__(self, plan: Plan, fps: float | None = None) -> None:
        writer = LeRobotWriter.create("", fps).for_sources(plan.episodes.meaning, None)
        stepping = Stepping(Results(plan.then(*writer.arranging())), None, Picking(), ())
        schemas: dict[Schema, str] = {}
        stepping.listing(lambda context, run: schemas.setdefault(_as_written(run), context.source_name))
        if not schemas:
            raise UsageError("No episode is left to train on. Check the filters.")
        _dimensions.refuse(
            _dimensions.of_legends((name, own.without_idle_notes().legend) for own, name in schemas.items())
        )
        self._schema = writer.schema_of_all(None, _schema.union_of(schemas))
        _refuse_lacking(self._schema, schemas)
        self._features = _features.features_of(self._schema)
        if not any(feature.key == _features.VECTORS[_roles.ACTION] for feature in self._features):
            raise UsageError("LeRobot's policies need the action, and no field is that. Say which is with `role=`.")
        self.fps = one_rate(self._schema.legend.values("fps"))
        self._carried, _ = _info.carried_keys(describe_logs(plan.sources))
        labels = {name: note._replace(dimensions=(), groups=()) for name, note in self._schema.legend.notes}
        operations = (*stepping.plan.operations, _Renumber(Legend().with_notes(labels)))
        stepping.plan = dataclasses.replace(stepping.plan, operations=operations)
        offsets = _fields.offsets_by_name([_name(own) for own in self._features if own.key not in _COUNTERS])
        plan, indices, fields, results = prepared(stepping, _fields.Wanted(offsets, None, (), False, False))
        self._samples = Samples(plan, indices, fields, None, None, results)
        self.lengths, self.firsts = self._samples._counts, self._samples._firsts

    def __len__(self) -> int:
        return len(self._samples)

    def remarks(self) -> list[str]:
        joins = (text for _, text in _vectors.remarks(self._features, self._schema.legend))
        return [*joins, *about_stacks(self._features)]

    def weighted(self, weights: Weights) -> list[tuple[Array, float]]:
        """The numbers of each source's episodes, with its weight."""
        return [(self.firsts.searchsorted(pool.firsts), pool.weight) for pool in self._samples._pools(weights)]

    def rows(self, offsets: Mapping[str, Sequence[int]]) -> "Rows":
        """`offsets` has those of the features that have an axis of rows, by their keys."""
        return Rows(self._samples, self._features, self.fps, offsets)

    def meta(self, measures_all_frames: bool) -> dict[str, bytes]:
        """The files by their paths. Colours are those of every episode, or else of a few from all over."""
        part = Part(Place(DEFAULT_SPLIT, 0, 1, 0, 0, 0), len(self.lengths), len(self), 0, {})
        codecs = {feature.key: [_USUAL_CODEC] for feature in self._features if feature.dtype == VIDEO}
        info = _info.describe(self._schema, [part], codecs, "3.0", self.fps) | self._carried
        totals, tasks = _statistics.Totals(), self._schema.legend.note(TASK_INDEX).labels
        own_tasks: list[dict[str, None]] = [{} for _ in self.lengths]
        for columns in self._measured_numbers(totals):
            for episode, task in dict.fromkeys(zip(columns["episode_index"].tolist(), columns[TASK_INDEX].tolist())):
                own_tasks[episode][tasks[task]] = None
        self._measure_pictures(totals, measures_all_frames)
        measured = totals.to_json()
        return {
            _layouts.INFO: json_bytes(info | {"storage_format": STORAGE_FORMAT}),
            _layouts.STATISTICS: json_bytes(
                {own.key: measured[own.key] for own in self._features if own.key in measured}
            ),
            _layouts.numbered(_layouts.EPISODE_TABLE, 0): self._episode_table(list(map(list, own_tasks))),
            **dict(_texts.files(self._features, self._schema.legend, True)),
        }

    def _only(self, features: Sequence[Feature]) -> Samples:
        names = set(map(_name, features))
        return self._samples._with_fields([field for field in self._samples._fields if field.name in names])

    def _measured_numbers(self, totals: _statistics.Totals) -> Iterator[dict[str, Array]]:
        features = [own for own in self._features if own.leaf.kind == "number" and _statistics.is_measured(own)]
        samples = self._only(features)
        fields = {field.name: field for field in samples._fields}
        for numbers, gathered in samples._lots(np.arange(len(self))):
            columns = _counters(samples, numbers, self.fps)
            for own in (own for own in features if own.key not in _COUNTERS):
                columns[own.key] = numbers_of(fields[_name(own)], gathered).astype(own.leaf.dtype, copy=False)
            for key, values in columns.items():
                totals.add_numbers(key, values)
            yield columns

    def _measure_pictures(self, totals: _statistics.Totals, measures_all_frames: bool) -> None:
        for feature in (own for own in self._features if own.leaf.kind == "image"):
            samples, count = self._only([feature]), len(self.lengths)
            is_thinned = count > _FEW_EPISODES and feature.dtype == VIDEO and not measures_all_frames
            episodes = np.linspace(0, count - 1, _FEW_EPISODES if is_thinned else count).round().astype(np.int64)

            def measured(episode: int, samples: Samples = samples, feature: Feature = feature) -> tuple[Array, int]:
                rows = self.firsts[episode] + _statistics.sampled_rows(int(self.lengths[episode]))
                frames = (samples[row][_name(feature)] for row in rows.tolist())
                if feature.is_depth:
                    return np.concatenate([_images.thinned(own).reshape(-1, 1, 1, 1) for own in frames]), len(rows)
                return np.sum([_statistics.colours_of(own[np.newaxis]) for own in frames], axis=0), len(rows)

            for values, frames in _files.ahead(measured, episodes.tolist(), _machine.usable_cores()):
                (totals.add_numbers if feature.is_depth else totals.add_colours)(feature.key, values, frames)

    def _episode_table(self, tasks: list[list[str]]) -> bytes:
        columns = {
            "episode_index": np.arange(len(tasks)),
            "tasks": _columns.object_array(list(map(_columns.object_array, tasks))),
            "length": self.lengths,
            "dataset_from_index": self.firsts,
            "dataset_to_index": self.firsts + self.lengths,
        }
        pq.write_table(_parts.table_of(columns), sink := pa.BufferOutputStream())
        return bytes(sink.getvalue())


class Rows:
    """Gives rows by their `index`, each with the keys, the windows and the padding of LeRobot's items, in NumPy."""

    def __init__(
        self, samples: Samples, features: Sequence[Feature], fps: float, offsets: Mapping[str, Sequence[int]]
    ) -> None:
        self._features, self._fps = {feature.key: feature for feature in features}, fps
        for key in sorted(offsets.keys() - self._features.keys()):
            raise UsageError(f"Rows of {key} are asked for, and the features are {', '.join(self._features)}.")
        self._offsets = {key: np.array(own, np.int64) for key, own in offsets.items()}
        by_name = {_name(self._features[key]): own for key, own in self._offsets.items()}
        self._samples = samples._with_fields(
            [field._replace(offsets=by_name.get(field.name, field.offsets)) for field in samples._fields]
        )

    def __call__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        samples, numbers = self._samples, np.array(indices, np.int64)
        columns, episodes = _counters(samples, numbers, self._fps), samples._episodes_of(numbers)
        for key, offsets in self._offsets.items():
            wanted = numbers[:, np.newaxis] + offsets
            nearest = wanted.clip(samples._firsts[episodes, np.newaxis], samples._ends[episodes, np.newaxis] - 1)
            columns[key + PAD_SUFFIX] = nearest != wanted
            if key in _COUNTERS:
                columns[key] = _counters(samples, nearest, self._fps)[key]
        stored = [(own, _name(own)) for own in self._features.values() if own.key not in _COUNTERS]
        return [
            {feature.key: _value(feature, sample[name]) for feature, name in stored}
            | {key: column[place] for key, column in columns.items()}
            for place, sample in enumerate(samples.__getitems__(indices))
        ]


def _name(feature: Feature) -> str:
    return _tree.name_of(feature.path)


def _counters(samples: Samples, numbers: Array, fps: float) -> dict[str, Array]:
    episodes = samples._episodes_of(numbers)
    positions = numbers - samples._firsts[episodes]
    return dict(zip(_COUNTERS, ((positions / fps).astype(np.float32), positions, episodes, numbers)))


def _value(feature: Feature, value: Any) -> Any:
    """A picture has its channels first, and a video has three of them."""
    if feature.is_language:
        return json.loads(value)
    if feature.leaf.kind == "text":
        return value
    value = np.asarray(value, feature.leaf.dtype)
    if feature.leaf.kind != "image":
        return value
    value = np.moveaxis(value if len(feature.leaf.shape) == 3 else value[..., np.newaxis], -1, -3)
    return value.repeat(3, axis=-3) if feature.dtype == VIDEO and value.shape[-3] == 1 else value
