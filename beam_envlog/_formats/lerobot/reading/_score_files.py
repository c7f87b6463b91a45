"""Reads the files of scores, and puts their values beside the rows that they belong to."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._shared import _arrow
from beam_envlog._formats.lerobot import _scores
from beam_envlog._formats.lerobot._scores import INDEX_COLUMNS, Heading
from beam_envlog._formats.lerobot.reading import _rows
from beam_envlog._formats.lerobot.reading._meta import about, cause_of
from beam_envlog._model import _columns
from beam_envlog._model._columns import Array
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, _MalformedError

_BATCH_ROWS = 1 << 16
_NOT_ALIGNED = "its rows do not fit the dataset's episodes"


class ScoreFile(NamedTuple):
    name: str
    stamp: Stamp
    heading: Heading
    columns: tuple[str, ...]
    bounds: Array  # Each episode has its first row in the file here, and then comes the end of the last one.

    def of_episodes(self, start: int, stop: int) -> "ScoreFile":
        return self._replace(bounds=self.bounds[start : stop + 1].copy())

    def rows(self, keys: Sequence[str], may_return: bool = False) -> Any:
        """Those of all its episodes, as an Arrow table, or None without any."""
        start, stop = self.bounds[[0, -1]].tolist()
        with about(self.stamp.location, ""):
            return _rows.read(self.stamp, keys, start, stop, may_return)[0] if start < stop else None

    def by_frame(self, keys: Sequence[str], lengths: Array, only: slice) -> dict[str, Array]:
        """Columns for `only` some rows of its episodes, which have these lengths."""
        if not keys or (table := self.rows(["frame_index", *keys], may_return=only != slice(None))) is None:
            return {}
        rows = np.repeat(np.cumsum(lengths) - lengths, np.diff(self.bounds)) + _rows.values(table["frame_index"])
        wanted = range(lengths.sum())[only]
        start, stop = rows.searchsorted([wanted.start, wanted.stop]).tolist()
        found: dict[str, Array] = {}
        for key in keys if start < stop else ():
            found[key] = values = _values(table[key].slice(start, stop - start))
            if stop - start < len(wanted):
                found[key] = np.full(len(wanted), None, object)
                found[key][rows[start:stop] - wanted.start] = _columns.object_array(values)
        return found


def _values(chunks: Any) -> Array:
    """A null leaves the other values their type."""
    if not chunks.null_count:
        return np.asarray(_rows.values(chunks))
    column = np.full(len(chunks), None, object)
    if chunks.null_count < len(chunks):
        is_valid = _arrow.to_numpy(chunks.combine_chunks().is_valid())
        column[is_valid] = _columns.object_array(_rows.values(chunks.drop_null()))
    return column


def find(folder: str, files: Mapping[str, FileInfo], lengths: Array) -> Iterator[tuple[str, ScoreFile | str]]:
    """Each path with its scores, or with why it has none for episodes of these lengths."""
    for path in sorted(path for path in files if path.startswith(f"{_scores.GROUP}/")):
        if name := _scores.name_in(path):
            try:
                with about(location := _files.join(folder, path), ""):
                    found = _opened(name, Stamp.of(location, files[path]), lengths)
            except DamageError as error:
                yield path, cause_of(error, location)
            else:
                yield path, found


def _opened(name: str, stamp: Stamp, lengths: Array) -> ScoreFile:
    with _files.open_for_reading(stamp.location) as source:
        file = pq.ParquetFile(source, page_checksum_verification=True)
        try:
            heading = Heading.of(file.schema_arrow.metadata)
        except (ValueError, LookupError, TypeError):
            raise _MalformedError("it is not in the form of LeRobot's scores") from None
        if heading.dataset["total_episodes"] > len(lengths) or heading.dataset["total_frames"] > lengths.sum():
            raise _MalformedError("it was made for a dataset with more episodes or frames")
        fields = [field for field in file.schema_arrow if field.name not in INDEX_COLUMNS]
        if odd := [field.name for field in fields if not _is_plain(field.type)]:
            raise _MalformedError(f"its column {odd[0]} holds neither numbers nor text")
        counts = _rows_by_episode(file, lengths)
    return ScoreFile(name, stamp, heading, tuple(own.name for own in fields), np.concatenate([[0], np.cumsum(counts)]))


def _is_plain(type_: Any) -> bool:
    if pa.types.is_list(type_) or pa.types.is_fixed_size_list(type_):
        return _is_plain(type_.value_type)
    return bool(pa.types.is_floating(type_) or pa.types.is_integer(type_) or type_ in (pa.bool_(), pa.string()))


def _rows_by_episode(file: Any, lengths: Array) -> Array:
    """LeRobot leaves the file behind when it deletes episodes, so each row is held against the frame that it names."""
    starts, counts, last = np.cumsum(lengths) - lengths, np.zeros(len(lengths), np.int64), -1
    for batch in file.iter_batches(_BATCH_ROWS, columns=list(INDEX_COLUMNS), use_threads=False):
        if any(column.null_count or not pa.types.is_integer(column.type) for column in batch.columns):
            raise _MalformedError(_NOT_ALIGNED)
        indices, episodes, frames = (_arrow.to_numpy(batch[key]).astype(np.int64) for key in INDEX_COLUMNS)
        if not ((episodes >= 0) & (episodes < len(lengths)) & (np.diff(indices, prepend=last) > 0)).all():
            raise _MalformedError(_NOT_ALIGNED)
        if not ((frames >= 0) & (frames < lengths[episodes]) & (indices == starts[episodes] + frames)).all():
            raise _MalformedError(_NOT_ALIGNED)
        counts, last = counts + np.bincount(episodes, minlength=len(lengths)), indices.max(initial=last)
    return counts
