"""Dreamer's episodes, and ExORL's. A row holds the reward that led to its observation, and often that action too."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _episode_files, _names, _transitions
from beam_envlog._formats.npz import _archive
from beam_envlog._formats.npz._archive import Archive, ArrayHeader
from beam_envlog._model import _columns, _facts, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import ACTION_FIELDS, Legend
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import _MalformedError

FLAGS = ("is_first", "is_last", "is_terminal")
MOVED = "action, reward, discount and any logprob are each moved up a row, to that on which the action was taken."
# The policy gives these along with its action, so they are stored in the same row as that.
_OF_THE_POLICY = re.compile(r"(action_|policy_)?(log_?probs?|logp|logits|entropy)|(action|policy)_(probs?|mean|std)")
# These are the simulator's own state, what is logged of it, the replay's counters and the agent's memory.
_NOT_SEEN = re.compile(
    r"physics|log[_/](?!.*(image|frame|video)).+|stepid|consec|reset|(dyn/)?(deter|stoch)|(dyn|enc|dec)/.+"
)
_MOST_METADATA_BYTES = 64 << 20  # This limits all the arrays of a file that have no row for each step.


def goes_with_action(name: str) -> bool:
    return name in ACTION_FIELDS or bool(_OF_THE_POLICY.fullmatch(name))


def paths_of(names: Iterable[str]) -> dict[str, _tree.Path]:
    wanted = {n: (n,) if goes_with_action(n) or n in FLAGS else _archive.path_of(n) for n in sorted(names)}
    return _names.free_paths(wanted)


def legend_of(fields: Mapping[str, ArrayHeader]) -> Legend:
    return _legend(tuple((name, len(header.shape) < 3) for name, header in sorted(fields.items())))


@functools.lru_cache(maxsize=16)  # The files of a folder mostly have the same arrays.
def _legend(are_vectors: tuple[tuple[str, bool], ...]) -> Legend:
    """Where an array is called observation, as in ExORL, the policy has seen no other vector."""
    vectors = dict(are_vectors)
    paths = paths_of(vectors)
    unseen = [
        _tree.name_of(paths[name])
        for name, is_vector in are_vectors
        if len(paths[name]) > 1
        and name != _roles.OBSERVATION
        and (_NOT_SEEN.fullmatch(name) or (is_vector and _roles.OBSERVATION in vectors))
    ]
    legend = Legend(action_fields=(*ACTION_FIELDS, *filter(_OF_THE_POLICY.fullmatch, vectors)))
    return _roles.with_state(legend, (), unseen)


def is_needed(path: _tree.Path, options: ReadOptions) -> bool:
    if path == ("action",):
        return options.enters(path) or (options.fields is not None and options.enters(("source_action",)))
    return len(path) == 1 or options.enters(path)


def unreadable_among(headers: Mapping[str, ArrayHeader]) -> tuple[_tree.Path, ...]:
    names = [name for name, header in headers.items() if not header.is_readable]
    return tuple(map(paths_of(headers).__getitem__, names)) if names else ()


def _is_blank(row: Array) -> bool:
    return not (row[row == row] != np.zeros((), row.dtype)).any()


def as_block(
    arrays: Mapping[str, Array], paths: Mapping[str, _tree.Path], moved: Collection[str], is_whole: bool, legend: Legend
) -> Block:
    """The first row of each `moved` array is a dummy. The last row becomes filler.

    An array that would lose a value in this way, or by the flags that are made here, is also kept as it is stored.
    """
    length = len(arrays["reward"])
    if "is_terminal" in arrays:
        is_terminated = not _is_blank(arrays["is_terminal"][-1:])
    else:
        is_terminated = "discount" in arrays and length > 1 and not arrays["discount"][-1].any()
    if "discount" not in arrays:
        arrays = {**arrays, "discount": np.ones(length, np.float32)}
        arrays["discount"][-1] = not is_terminated
    last = np.arange(length) == length - 1
    implied = {"is_first": last[::-1], "is_last": last & is_whole, "is_terminal": last & is_terminated}
    columns: dict[_tree.Path, Array] = {}
    for name, array in arrays.items():
        if goes_with_action(name):
            column = array[:, 0] if name in ("reward", "discount") and array.shape[1:] == (1,) else array
            columns[name,] = _columns.extended(column[1:] if name in moved else column[:-1])
            # Where the recording stops, the last action is one whose step was never finished. What the policy gives
            # in any last row is of an action that was not taken.
            is_dummy = name == "discount" or (name not in moved and not (is_whole and name == "action"))
            if not is_dummy and not _is_blank(column[:1] if name in moved else column[-1:]):
                columns[f"source_{name}",] = array
        elif name not in FLAGS:
            columns[paths[name]] = array
        elif not np.array_equal(array.ravel(), implied[name]):
            columns[f"source_{name}",] = array
    endings = _facts.endings_of(np.array([is_terminated]), np.array([is_whole]))
    return _transitions.flagged(_tree.nested(columns), np.array([length]), endings, True, legend)


@dataclass(frozen=True, eq=False, kw_only=True)
class EpisodeFile(Segment):
    num_steps: int
    fields: Mapping[str, ArrayHeader]
    metadata: Mapping[str, ArrayHeader]
    unreadable: tuple[_tree.Path, ...]

    @classmethod
    def of(cls, stamp: Stamp, headers: Mapping[str, ArrayHeader]) -> "EpisodeFile":
        length = headers["reward"].rows or 0
        readable = {name: header for name, header in headers.items() if header.is_readable}
        fields = {name: header for name, header in readable.items() if header.rows == length}
        # An array that is a row short has been cut, or has another alignment, and is no metadata.
        near = (name for name, header in readable.items() if header.rows in (length - 1, length + 1) and length > 2)
        if uneven := sorted(({*ACTION_FIELDS, *near} & headers.keys()) - fields.keys()):
            raise _MalformedError(f"{uneven[0]} does not have numbers in each of the {length:,} rows of reward")
        once = {name: header for name, header in readable.items() if name not in fields}
        if sum(header.nbytes for header in once.values()) > _MOST_METADATA_BYTES:
            raise _MalformedError(
                f"its arrays without a row for each step are past the limit of {_MOST_METADATA_BYTES >> 20} MiB"
            )
        return cls(
            **_episode_files.segment_fields(stamp, length),
            decoded_bytes=max(1, sum(header.nbytes for header in fields.values())),
            legend=legend_of(fields),
            fields=fields,
            metadata=once,
            unreadable=unreadable_among(headers),
        )

    def episode_id(self, number: int) -> str:
        return _episode_files.episode_id(self.location)

    def facts(self, start: int, stop: int) -> dict[str, Any]:
        return {"num_steps": self.num_steps, "metadata": [self._read_metadata()], "has_filler": True}

    def _read_metadata(self) -> dict[str, Any] | None:
        """The plan does not hold it, as that of many files would add up."""
        if not self.metadata:
            return None
        with _archive.naming_damage(self.stamps[0]):
            archive = Archive(self.stamps[0])
            once = {name: archive.read(name, header)[()] for name, header in self.metadata.items()}
        return {name: own.item() if isinstance(own, np.generic) else own for name, own in once.items()}

    def decode(self, start: int, stop: int, options: ReadOptions) -> Block:
        _archive.refuse_unreadable(self.location, self.unreadable, options)
        paths = paths_of(self.fields)
        wanted = {name: header for name, header in self.fields.items() if is_needed(paths[name], options)}
        _archive.check_size(self.location, wanted.values(), self.num_steps)
        with _archive.naming_damage(self.stamps[0]):
            archive = Archive(self.stamps[0])
            arrays = {name: archive.read(name, header) for name, header in wanted.items()}
            if "is_first" in arrays and not _is_blank(arrays["is_first"][1:]):
                raise _MalformedError("it holds several episodes, and is not named as DreamerV3 names its chunks")
            if "action" in arrays and not _is_blank(arrays["action"][:1]):
                raise _MalformedError(
                    "its first row has an action, where Dreamer has zeros, so nothing shows which observation each "
                    "action was taken from. To say that, load it with `reader=`"
                )
        is_whole = "is_last" not in arrays or not _is_blank(arrays["is_last"][-1:])
        return as_block(arrays, paths, self.legend.action_fields, is_whole, self.legend)
