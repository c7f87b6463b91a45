"""Writes one part: its rows, its videos, and what is said of each episode."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._output import Outputs
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._writer import Place
from beam_envlog._formats.lerobot import _features, _layouts, _scores, _statistics
from beam_envlog._formats.lerobot._features import ENTRIES, TASK_INDEX, Feature
from beam_envlog._formats.lerobot._layouts import CHUNK_FILES, LAYOUTS
from beam_envlog._formats.lerobot._statistics import QUANTILES, Statistics
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model import _columns, _tree
from beam_envlog._model._block import Block, group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import TIMESTAMP
from beam_envlog._model._schema import Schema
from beam_envlog._model._types import Leaf, Struct, Type
from beam_envlog._video import _clips, _encoding
from beam_envlog._video._clips import Clip, Form
from beam_envlog._video._frames import VIDEO

COLOURS, TOTALS, LINES = "colours.parquet", "statistics.npz", "episodes.jsonl"
SCORES = "scores-{}.parquet"  # A part has its rows of each score here, until they are joined.
GROUP_EPISODES = 2048  # The statistics of a short episode take far more memory than its rows.
VIDEO_FILE_BYTES = 200 << 20
# LeRobot looks frames up by float32 times, which soon after this are further apart than its tolerance.
VIDEO_FILE_SECONDS = 1000


class TableFile:
    """A Parquet file whose columns are those of the first rows that it is given."""

    def __init__(self, outputs: Outputs, path: str) -> None:
        self._output = outputs.stream(path)
        self._writer: Any = None
        # Statistics hardly repeat, and looking for repeats is half the work of writing them.
        self._options = {"use_dictionary": not path.startswith(_layouts.EPISODE_TABLES), "write_page_checksum": True}

    def add(self, table: Any) -> None:
        if self._writer is None:
            self._sink = pa.BufferedOutputStream(pa.PythonFile(self._output, "w"), 1 << 20)
            self._writer = pq.ParquetWriter(self._sink, table.schema, compression="zstd", **self._options)
        if table.num_rows:
            self._writer.write_table(table)

    def close(self) -> None:
        self._writer.close()
        self._sink.detach()
        self._output.finish()


def table_of(columns: dict[str, Array]) -> Any:
    """With plain lists for tensors, as LeRobot's tables of episodes have."""
    arrays = {}
    for name, values in columns.items():
        leaf = _columns.type_of(values, measure=False)
        assert isinstance(leaf, Leaf)
        type_ = (
            pa.from_numpy_dtype(leaf.dtype)
            if leaf.kind == "number"
            else pa.string()
            if leaf.kind == "text"
            else pa.binary()
        )
        for _ in leaf.shape:
            type_ = pa.list_(type_)
        arrays[name] = _arrow.to_arrow(values, _arrow.Column((), leaf, pa.field(name, type_)))
    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def _to_arrow(values: Array, feature: Feature) -> Any:
    if feature.is_language:
        return pa.array(map(json.loads, values), feature.column.field.type)
    return _arrow.to_arrow(values, feature.column)


class _ClipJoiner:
    """Joins clips into files, each of which has the number of its first episode."""

    def __init__(self, outputs: Outputs, key: str, version: str, fps: float) -> None:
        self._outputs, self._key, self._version, self._fps = outputs, key, version, fps
        self._stack = contextlib.ExitStack()
        self._form: Form | None = None
        self._size = self._number = 0
        self.codecs: set[tuple[str, str]] = set()

    def add(self, clip: Clip, episode: int) -> tuple[int, int]:
        """Returns the number of the file, and the episode's first frame there."""
        if self._version != "2.1" and self._form and clip.form.delay < self._form.delay:
            # Frames may always be decoded earlier than they must, and so share a file.
            clip = dataclasses.replace(clip, form=clip.form._replace(delay=self._form.delay))
        if self._version == "2.1" or clip.form != self._form or self._is_full(clip):
            self.close()
            path = LAYOUTS[self._version].video_path(episode, self._key)
            file = self._stack.enter_context(open(self._stack.enter_context(self._outputs.seekable(path)), "wb"))  # noqa: SIM115
            self._muxer: _clips.Muxer = _clips.Muxer(file, _encoding.rate_of(self._fps))
            self._stack.callback(self._muxer.close)
            self._form, self._size, self._number = clip.form, 0, episode
        first = self._muxer.count + clip.shown.start
        self._muxer.add(clip)
        self._size += len(clip.content)
        self.codecs.add((clip.form.codec, clip.form.pixel_format))
        return self._number, first

    def _is_full(self, clip: Clip) -> bool:
        return (
            self._size + len(clip.content) > VIDEO_FILE_BYTES
            or self._muxer.count + len(clip) > VIDEO_FILE_SECONDS * self._fps
        )

    def close(self) -> None:
        self._stack.close()


class LeRobotPart:
    def __init__(self, outputs: Outputs, schema: Schema, place: Place, version: str, fps: float) -> None:
        self._outputs, self._place, self._version, self._fps = outputs, place, version, fps
        self._features, self._tasks = _features.features_of(schema), schema.legend.note(TASK_INDEX).labels
        self._stored = [feature for feature in self._features if feature.dtype != VIDEO]
        pictures = {feature.key: {"_type": "Image"} for feature in self._stored if feature.dtype == "image"}
        described = {"huggingface": json.dumps({"info": {"features": pictures}})} if pictures else None
        self._schema = pa.schema([feature.column.field for feature in self._stored], described)
        self._cameras = {f.key: _ClipJoiner(outputs, f.key, version, fps) for f in self._features if f.dtype == VIDEO}
        self._sidecar, self._totals = _sidecar.open_writer(outputs, schema), _statistics.Totals()
        self._entries, self._scores = types_of(schema), _scores.columns_of(schema)
        self._tables: dict[str, TableFile] = {}
        self._lines = outputs.stream(_layouts.own_file(place.serial, LINES)) if version == "2.1" else None
        self._episode, self._row = place.first_episode, place.first_row

    def _table(self, path: str) -> TableFile:
        if path not in self._tables:
            self._tables[path] = TableFile(self._outputs, path)
        return self._tables[path]

    def write(self, blocks: Sequence[Block], schema: Schema) -> None:
        self._sidecar.write(blocks, schema)
        pieces = [
            block if len(block) <= GROUP_EPISODES else block.take(range(start, min(start + GROUP_EPISODES, len(block))))
            for block in blocks
            for start in range(0, len(block), GROUP_EPISODES)
        ]
        for start, stop in group_by_size(list(map(len, pieces)), GROUP_EPISODES):
            self._write_group(pieces[start:stop])

    def _write_group(self, blocks: Sequence[Block]) -> None:
        tables: dict[str, list[Any]] = {}
        for block in blocks:
            for path, table in self._write_block(block).items():
                tables.setdefault(path, []).append(table)
            self._episode, self._row = self._episode + len(block), self._row + block.num_rows
        for path, parts in tables.items():  # All blocks go into one row group.
            self._table(path).add(pa.concat_tables(parts))

    def _write_block(self, block: Block) -> dict[str, Any]:
        """Returns the rows for the tables that all of the part's episodes share."""
        numbers, serial = self._episode + np.arange(len(block)), self._place.serial
        tree = block.columns | {
            TIMESTAMP: (block.positions / self._fps).astype(np.float32),
            "frame_index": block.positions,
            "episode_index": block.by_row(numbers),
            "index": self._row + np.arange(block.num_rows),
        }
        columns = {feature.key: _tree.get(tree, feature.path) for feature in self._features}
        data = pa.Table.from_arrays([_to_arrow(columns[f.key], f) for f in self._stored], schema=self._schema)
        measured = {
            f.key: self._measure(f, columns[f.key], block) for f in self._features if _statistics.is_measured(f)
        }
        tasks = [
            [self._tasks[n] for n in dict.fromkeys(own.tolist())]
            for own in np.split(columns[TASK_INDEX], block.bounds[1:-1])
        ]
        places, tables = self._add_videos(columns, block)
        tables |= self._score_rows(tree)
        if self._lines is not None:
            self._write_episodes(block, data, tasks, measured)
            return tables
        return tables | {
            LAYOUTS["3.0"].data_path(serial): data,
            _layouts.numbered(_layouts.EPISODE_TABLE, serial): self._episode_rows(block, tasks, places, measured),
        }

    def _add_videos(self, columns: Mapping[str, Array], block: Block) -> tuple[dict[str, Array], dict[str, Any]]:
        """Returns each episode's file and first frame by camera, and the rows for the table of colours."""
        numbers = (self._episode + self._place.shift + np.arange(len(block))).tolist()
        clips = {key: [frame.clip for frame in columns[key][block.bounds[:-1]]] for key in self._cameras}
        places = {key: np.array(list(map(self._cameras[key].add, clips[key], numbers))) for key in clips}
        colours = {key: _columns.object_array(list(map(_statistics.stored_form, own))) for key, own in clips.items()}
        return places, {_layouts.own_file(self._place.serial, COLOURS): table_of(colours)} if colours else {}

    def _score_rows(self, tree: _tree.Tree) -> dict[str, Any]:
        """A frame has a row if it has any of the score's values."""
        tables = {}
        for number, (name, leaves) in enumerate(self._scores.items()):
            values, schema = tree[_scores.GROUP][name], score_schema(leaves)
            if len(rows := np.flatnonzero(np.any([_columns.is_present(values[key]) for key in leaves], axis=0))):
                arrays = [_arrow.primitives(tree[key][rows], pa.int64()) for key in _scores.INDEX_COLUMNS]
                arrays += [
                    _arrow.to_arrow(values[key][rows], _arrow.Column((), leaf, schema.field(key)))
                    for key, leaf in leaves.items()
                ]
                path = _layouts.own_file(self._place.serial, SCORES.format(number))
                tables[path] = pa.Table.from_arrays(arrays, schema=schema)
        return tables

    def _measure(self, feature: Feature, column: Array, block: Block) -> Statistics:
        if feature.leaf.kind == "number":
            self._totals.add_numbers(feature.key, column)
            return _statistics.of_numbers(column, block.bounds)
        episodes = np.split(column, block.bounds[1:-1])
        frames = np.array([len(_statistics.sampled_rows(len(own))) for own in episodes])
        if feature.is_depth:
            depths = list(map(_statistics.depths_of, episodes))
            self._totals.add_numbers(feature.key, values := np.concatenate(depths), int(frames.sum()))
            return _statistics.of_numbers(values, np.cumsum([0, *map(len, depths)])) | {"count": frames.reshape(-1, 1)}
        measures = []
        for own, count in zip(episodes, frames.tolist()):
            colours = own[0].clip.colours if feature.dtype == VIDEO else _statistics.colours_of(own)
            if colours is None:
                measures.append(own[0].clip.measures)
                self._totals.add_stated(feature.key, _statistics.Pooled(measures[-1], count))
            else:
                measures.append(_statistics.measures_of(colours))
                self._totals.add_colours(feature.key, colours, count)
        return _statistics.of_pictures(np.array(measures), frames)

    def _episode_rows(
        self, block: Block, tasks: list[list[str]], places: dict[str, Array], measured: dict[str, Statistics]
    ) -> Any:
        def file_numbers(prefix: str, numbers: Any) -> dict[str, Array]:
            chunks, files = np.divmod(np.broadcast_to(numbers, len(block)), CHUNK_FILES)
            return {f"{prefix}/chunk_index": chunks, f"{prefix}/file_index": files}

        columns = {
            "episode_index": self._episode + np.arange(len(block)),
            "tasks": _columns.object_array(list(map(_columns.object_array, tasks))),
            "length": block.lengths,
            **file_numbers("data", self._place.serial),
            "dataset_from_index": self._row + block.bounds[:-1],
            "dataset_to_index": self._row + block.bounds[1:],
        }
        for key, (numbers, firsts) in ((key, own.T) for key, own in places.items()):
            columns |= file_numbers(f"videos/{key}", numbers)
            columns[f"videos/{key}/from_timestamp"] = firsts / self._fps
            columns[f"videos/{key}/to_timestamp"] = (firsts + block.lengths) / self._fps
        columns |= {f"stats/{key}/{name}": values for key, own in measured.items() for name, values in own.items()}
        return added(table_of(columns | file_numbers("meta/episodes", 0)), self._entries, block)

    def _write_episodes(self, block: Block, data: Any, tasks: list[list[str]], measured: dict[str, Statistics]) -> None:
        """For v2.1: a file of rows for each, and a line for each of two files that all parts share."""
        assert self._lines is not None
        lists = {
            key: {n: values.tolist() for n, values in own.items() if n not in QUANTILES}
            for key, own in measured.items()
        }
        for slot, (start, length) in enumerate(zip(block.bounds.tolist(), block.lengths.tolist())):
            number = self._episode + slot
            self._write_rows(LAYOUTS["2.1"].data_path(number), data.slice(start, length))
            own = {key: {name: values[slot] for name, values in measures.items()} for key, measures in lists.items()}
            entries = of_episode(self._entries, block.values("metadata")[slot])
            for line in ({"tasks": tasks[slot], "length": length, **entries}, {"stats": own}):
                self._lines.write(json.dumps({"episode_index": number} | line).encode() + b"\n")

    def _write_rows(self, path: str, rows: Any) -> None:
        table = TableFile(self._outputs, path)
        table.add(rows)
        table.close()

    def close(self) -> dict[str, list[tuple[str, str]]]:
        """Returns the codecs of each camera."""
        files: list[Any] = [self._sidecar, *self._cameras.values(), *self._tables.values()]
        for closing in files:
            closing.close()
        totals = self._totals.to_bytes(feature.key for feature in self._features)
        self._outputs.put(_layouts.own_file(self._place.serial, TOTALS), totals)
        return {key: sorted(camera.codecs) for key, camera in self._cameras.items()}


def score_schema(leaves: Mapping[str, Leaf]) -> Any:
    def arrow_type(leaf: Leaf) -> Any:
        return _arrow.nested_lists(pa.string() if leaf.kind == "text" else pa.from_numpy_dtype(leaf.dtype), leaf)

    return pa.schema(dict.fromkeys(_scores.INDEX_COLUMNS, pa.int64()) | {k: arrow_type(v) for k, v in leaves.items()})


def types_of(schema: Schema) -> dict[str, Type]:
    known = dict(schema.metadata.fields) if isinstance(schema.metadata, Struct) else {}
    return {key: known[key] for key in sorted(schema.legend.values(ENTRIES)) if key in known}


def of_episode(types: Mapping[str, Type], metadata: Any) -> dict[str, Any]:
    own = metadata if isinstance(metadata, dict) else {}
    return {key: plain(own[key]) for key in types if own.get(key) is not None}


def added(table: Any, types: Mapping[str, Type], block: Block) -> Any:
    """The table of these episodes, with a column for each entry."""
    rows = [of_episode(types, metadata) for metadata in block.values("metadata")] if types else []
    for key, type_ in types.items():
        values, stored = [row.get(key) for row in rows], _arrow_type(type_)
        if stored is None:
            values, stored = [None if value is None else json.dumps(value) for value in values], pa.string()
        table = table.append_column(key, pa.array(values, stored))
    return table


def _arrow_type(type_: Type) -> Any:
    """None where only JSON text can hold all values."""
    if isinstance(type_, Struct):
        children = {str(key): _arrow_type(child) for key, child in type_.fields}
        return None if type_.is_tuple or any(child is None for child in children.values()) else pa.struct(children)
    if type_.kind not in ("number", "text"):
        return None
    stored = pa.string() if type_.kind == "text" else pa.from_numpy_dtype(type_.dtype)
    for _ in type_.shape:
        stored = pa.list_(stored)
    return stored
