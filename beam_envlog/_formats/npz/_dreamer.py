"""Dreamer's episodes, and ExORL's. A row holds the reward that led to its observation, and often that action too."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _episode_files, _transitions
from beam_envlog._formats.npz import _archive
from beam_envlog._formats.npz._archive import Archive, Header
from beam_envlog._model import _columns, _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, Legend
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DataWarning, _MalformedError

FLAGS = ("is_first", "is_last", "is_terminal")
MOVED = "action, reward and discount are each moved up a row, to that on which the action was taken."


def is_needed(name: str, options: ReadOptions) -> bool:
    return name in (*FLAGS, "reward", "discount") or options.enters(_path_of(name))


def _path_of(name: str) -> tuple[str, ...]:
    return (name,) if name in ACTION_FIELDS else _archive.path_of(name)


def as_block(arrays: Mapping[str, Array], moved: Collection[str], is_whole: bool, source: str, legend: Legend) -> Block:
    """The first row of each `moved` array is a dummy. The last row becomes filler."""
    length = len(arrays["reward"])
    if "is_terminal" in arrays:
        is_terminated = bool(arrays["is_terminal"][-1].any())
    else:
        is_terminated = "discount" in arrays and length > 1 and not arrays["discount"][-1].any()
    if "discount" not in arrays:
        arrays = {**arrays, "discount": np.ones(length, np.float32)}
        arrays["discount"][-1] = not is_terminated
    columns: dict[tuple[str, ...], Array] = {}
    for name, array in arrays.items():
        if name in ACTION_FIELDS:
            column = array[:, 0] if name != "action" and array.shape[1:] == (1,) else array
            dropped = column[:1] if name in moved else column[-1:]
            if name != "discount" and (dropped[dropped == dropped] != 0).any():
                row = "first row, which nothing has led to," if name in moved else "last row, which leads to nothing,"
                message = f"{source}: some episodes have {name} values in their {row} and those are left out."
                warnings.warn(message, DataWarning, stacklevel=1)
            columns[name,] = _columns.extended(column[1:] if name in moved else column[:-1])
        elif name not in FLAGS:
            columns[_archive.path_of(name)] = array
    endings = _facts.endings_of(np.array([is_terminated]), np.array([is_whole]))
    return _transitions.flagged(_tree.nested(columns), np.array([length]), endings, True, legend)


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeFile(Segment):
    num_steps: int
    fields: Mapping[str, Header]
    metadata: Any

    @classmethod
    def of(cls, stamp: Stamp, archive: Archive, headers: Mapping[str, Header]) -> "EpisodeFile":
        length = headers["reward"].rows or 0
        readable = {name: header for name, header in headers.items() if header.is_readable}
        fields = {name: header for name, header in readable.items() if header.rows == length}
        # An array that is a row short has been cut, or has another alignment, and is no metadata.
        near = (name for name, header in readable.items() if header.rows in (length - 1, length + 1) and length > 2)
        if uneven := sorted(({*ACTION_FIELDS, *near} & headers.keys()) - fields.keys()):
            raise _MalformedError(f"{uneven[0]} does not have numbers in each of the {length:,} rows of reward")
        once = {name: archive.read(name, header)[()] for name, header in readable.items() if name not in fields}
        return cls(
            **_episode_files.segment_fields(stamp, length),
            decoded_bytes=max(1, sum(header.nbytes for header in fields.values())),
            fields=fields,
            metadata={name: own.item() if isinstance(own, np.generic) else own for name, own in once.items()} or None,
        )

    def episode_id(self, number: int) -> str:
        return _episode_files.episode_id(self.location)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        return {"num_steps": self.num_steps, "metadata": [self.metadata], "has_filler": True}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        with _archive.naming_damage(self.stamps[0]):
            archive = Archive(self.stamps[0])
            arrays = {name: archive.read(name, own) for name, own in self.fields.items() if is_needed(name, options)}
            if "is_first" in arrays and arrays["is_first"][1:].any():
                raise _MalformedError("it holds several episodes, and is not named as DreamerV3 names its chunks")
        return as_block(arrays, ACTION_FIELDS, True, self.source_name, self.legend)
