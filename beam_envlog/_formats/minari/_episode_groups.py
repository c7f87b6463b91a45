"""Writes each episode as a group of an HDF5 file, through h5py's low-level calls, which are far quicker."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from isal import isal_zlib

from beam_envlog._formats._output import Outputs
from beam_envlog._formats._shared import _hdf5
from beam_envlog._formats._writer import DATA
from beam_envlog._formats.minari import _mapping, _spaces
from beam_envlog._formats.minari._mapping import INFOS, Stored
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model import _columns, _images, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog.errors import UsageError

_DEFLATED_ROW_BYTES = 4096
_COMPACT_BYTES = 4096  # Up to this size, values lie in their dataset's header.
_REWARD_SUMMARIES = ("rewards_sum", "rewards_mean", "rewards_std", "rewards_min", "rewards_max")


class GroupWriter:
    def __init__(self, outputs: Outputs, schema: Schema) -> None:
        self._h5py, self._stack = _hdf5.library(), contextlib.ExitStack()
        self._sidecar = _sidecar.open_writer(outputs, schema)
        self._path = self._stack.enter_context(outputs.seekable(DATA))
        with _hdf5.writing(self._path):
            self._file = self._stack.enter_context(self._h5py.File(self._path, "w", track_order=True, locking=False))
        _hdf5.limit_cache(self._file)
        self._plain, self._compact = (self._h5py.h5p.create(self._h5py.h5p.DATASET_CREATE) for _ in range(2))
        self._plain.set_obj_track_times(False)
        self._compact.set_obj_track_times(False)
        self._compact.set_layout(self._h5py.h5d.COMPACT)
        self._space = functools.lru_cache(maxsize=4096)(self._h5py.h5s.create_simple)
        self._type = functools.cache(lambda dtype: self._h5py.h5t.py_create(dtype, logical=True))
        self._count, short = 0, _mapping.short_infos(schema.legend)
        self._short = {path for path, _ in _types.leaf_types(schema.steps) if _tree.name_of(path) in short}
        self._extents: dict[str, _spaces.Extent] = {}

    def write(self, blocks: Sequence[Block], schema: Schema) -> None:
        self._sidecar.write(blocks, schema)
        with _hdf5.writing(self._path):
            self._write(blocks, schema)

    def _write(self, blocks: Sequence[Block], schema: Schema) -> None:
        fields = _mapping.stored_fields(schema.steps)
        as_jpeg = _mapping.uses_jpeg(fields)
        for block in blocks:
            columns = [_tree.get(block.columns, field.path) for field in fields]
            self._measure(block, fields, columns)
            for slot, summaries in enumerate(_reward_summaries(block)):
                group = self._write_episode(block, slot, fields, columns, as_jpeg)
                own = {"id": self._count, "total_steps": block.values("num_steps")[slot] - 1}
                own |= zip(_REWARD_SUMMARIES, summaries)
                for name, value in (dict(_attributes(block.values("metadata")[slot])) | own).items():
                    self._put_attribute(group, name, value)
                self._count += 1

    def _measure(self, block: Block, fields: list[Stored], columns: list[Array]) -> None:
        for field, column in zip(fields, columns):
            if field.names[0] in ("observations", "actions"):
                extent = _spaces.extent_of(
                    field, column if field.has_closing_row else np.delete(column, block.last_rows, 0)
                )
                name = "/".join(field.names)
                self._extents[name] = _spaces.joined([self._extents.get(name, extent), extent])

    def _write_episode(self, block: Block, slot: int, fields: list[Stored], columns: list[Array], as_jpeg: bool) -> Any:
        start, stop = block.bounds[slot : slot + 2].tolist()
        group = self._h5py.h5g.create(self._file.id, b"episode_%d" % self._count)
        groups = {(): group, (INFOS,): self._h5py.h5g.create(group, INFOS.encode())}
        is_last = np.arange(stop - start - 1) == stop - start - 2
        terminations = is_last & (block.values("ending")[slot] == "terminated")
        for field, column in zip(fields, columns):
            values = column[start : stop if field.has_closing_row and field.path not in self._short else stop - 1]
            if field.path == ("discount",) and values.ndim == 1 and (values[:-1] == ~terminations).all():
                continue  # It says no more than the terminations do.
            for depth in range(1, len(field.names)):
                if field.names[:depth] not in groups:
                    groups[field.names[:depth]] = self._h5py.h5g.create(
                        groups[field.names[: depth - 1]], field.names[depth - 1].encode()
                    )
            self._put_field(groups[field.names[:-1]], field, values, as_jpeg)
        for name, values in _info_arrays(block.values("metadata")[slot]):
            with contextlib.suppress(ValueError):  # A field has this name, so only the sidecar keeps it.
                self._h5py.Group(groups[INFOS,]).create_dataset(name, data=values)
        self._put(group, "terminations", terminations)
        self._put(group, "truncations", is_last & ~terminations)
        return group

    def _put_field(self, group: Any, field: Stored, values: Array, as_jpeg: bool) -> None:
        name, leaf, shape = field.names[-1], field.leaf, tuple(size or 0 for size in field.leaf.shape)
        if field.nulls:
            self._put(group, field.nulls[-1], np.array([value is None for value in values]))
            blank = np.zeros(shape, leaf.dtype) if leaf.kind in ("number", "image") else np.full(shape, "", object)[()]
            values = _columns.object_array([blank if value is None else value for value in values])
            values = values if leaf.kind == "image" else np.array(values.tolist(), leaf.dtype)
        if as_jpeg and field.is_image:
            files = self._h5py.Group(group).create_dataset(name, len(values), self._h5py.vlen_dtype(np.uint8))
            for row, image in enumerate(values):
                files[row] = np.frombuffer(image.data, np.uint8)
        elif leaf.kind in ("text", "json"):
            if any("\0" in text for text in values.flat):
                raise UsageError(f"{_tree.name_of(field.path)} has a NUL, which HDF5 cannot store. Use `DropFields`.")
            texts = _columns.object_array([text.encode(errors="backslashreplace") for text in values.flat])
            self._h5py.Group(group).create_dataset(
                name, data=texts.reshape(values.shape), dtype=self._h5py.string_dtype()
            )
        elif leaf.kind == "image" or (len(shape) > 1 and math.prod(shape) * leaf.dtype.itemsize >= _DEFLATED_ROW_BYTES):
            frames = self._h5py.Group(group).create_dataset(
                name, (len(values), *shape), leaf.dtype, chunks=(1, *shape), compression="gzip"
            )
            for row, value in enumerate(values):
                content = np.ascontiguousarray(_images.pixels_of(value), leaf.dtype)
                frames.id.write_direct_chunk((row, *[0] * len(shape)), isal_zlib.compress(content.data, 1))
        else:
            self._put(group, name, values)

    def _put(self, group: Any, name: str, values: Array) -> None:
        layout, type_ = self._compact if 0 < values.nbytes <= _COMPACT_BYTES else self._plain, self._type(values.dtype)
        dataset = self._h5py.h5d.create(group, name.encode(), type_, self._space(values.shape), layout)
        dataset.write(self._h5py.h5s.ALL, self._h5py.h5s.ALL, np.ascontiguousarray(values), type_)

    def _put_attribute(self, group: Any, name: str, value: Any) -> None:
        if isinstance(value, str):
            self._h5py.Group(group).attrs[name] = value
        else:
            number = np.array(value)
            type_ = self._type(number.dtype)
            self._h5py.h5a.create(group, name.encode(), type_, self._space(())).write(number, type_)

    def close(self) -> dict[str, _spaces.Extent]:
        self._sidecar.close()
        with _hdf5.writing(self._path):
            self._stack.close()
        return self._extents


def _reward_summaries(block: Block) -> list[list[float]]:
    """In the order of their names."""
    rewards = np.delete(block.columns["reward"], block.last_rows, 0).astype(float).reshape(-1)
    counts = (block.lengths - 1) * math.prod(block.columns["reward"].shape[1:])
    if not counts.all():
        return [[0.0] * len(_REWARD_SUMMARIES)] * len(block)
    starts = np.cumsum(counts) - counts
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(rewards, starts)
        deviations = np.sqrt(np.add.reduceat(np.square(rewards - np.repeat(sums / counts, counts)), starts) / counts)
        extremes = (extreme.reduceat(rewards, starts) for extreme in (np.minimum, np.maximum))
        return list(np.stack([sums, sums / counts, deviations, *extremes], axis=1).tolist())


def _info_arrays(metadata: Any) -> Iterator[tuple[str, Array]]:
    """What a Minari source had among its infos without a row for each step."""
    for path, value in _tree.leaves(metadata.get(INFOS) if isinstance(metadata, dict) else None):
        if (
            path
            and isinstance(value, np.ndarray)
            and value.dtype != object
            and all(str(key).isidentifier() for key in path)
        ):
            yield _tree.name_of(path), value


def _attributes(metadata: Any) -> Iterator[tuple[str, Any]]:
    """The single numbers and texts, where Minari's users look for them. The sidecar has all of it."""
    for path, value in _tree.leaves(metadata if isinstance(metadata, dict) else None):
        name = _tree.name_of(path)
        is_number = isinstance(value, float | np.number | np.bool_) or (
            isinstance(value, int) and -(2**63) <= value < 2**64
        )
        is_kept = (
            name.isprintable()
            and name
            and name != "options"
            and (name != "seed" or isinstance(value, int | np.integer))
        )
        if is_kept and (is_number or (type(value) is str and value.isprintable())):
            yield name, value
