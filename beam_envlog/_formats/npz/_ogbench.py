"""OGBench's flat files. `terminals` marks the last row of each episode, also where only time ran out."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from beam_envlog._formats._abilities import KeepsState, KnowsSizes, Lister, Listing, RandomAccess
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._shared import _names, _transitions
from beam_envlog._formats.npz import _archive
from beam_envlog._formats.npz._archive import Archive, ArrayHeader
from beam_envlog._model import _facts, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import _MalformedError

KEYS = frozenset(["observations", "actions", "terminals"])
# A file with one of these is laid out as D4RL's are, where `terminals` means something else.
FOREIGN_KEYS = frozenset(["rewards", "timeouts", "next_observations"])
MOVED = "actions is called action, and terminals gives the ends. No row is moved."
_MOST_EPISODES = 1 << 23


def _path_of(name: str) -> tuple[str, ...]:
    return ("action",) if name == "actions" else _archive.path_of(name)


@dataclass(frozen=True, eq=False, kw_only=True)
class FlatFile(KnowsSizes, KeepsState, RandomAccess):
    opening: str
    fields: Mapping[str, ArrayHeader]
    paths: Mapping[str, _tree.Path]
    unreadable: tuple[_tree.Path, ...]
    bounds: Array
    is_cut_off: bool  # Its last row has no mark.

    def episode_bytes(self) -> Array:
        return np.asarray(self.known_lengths() * (self.decoded_bytes / self.bounds[-1]))

    def known_lengths(self) -> Array:
        return np.diff(self.bounds)

    def lister(self, options: ReadOptions, cached: bool) -> Lister:
        stamp, lock = self.stamps[0], threading.Lock()
        with _archive.naming_damage(stamp):
            archive = Archive(stamp, self.opening)

        def endings(start: int, stop: int) -> Array:
            is_open = (np.arange(start, stop) == self.num_episodes - 1) & self.is_cut_off
            return _facts.endings_of(np.zeros(stop - start, bool), ~is_open)

        def decode(start: int, stop: int) -> Block:
            rows = range(self.bounds[start], self.bounds[stop])
            _archive.refuse_unreadable(self.location, self.unreadable, options)
            wanted = {name: header for name, header in self.fields.items() if options.enters(self.paths[name])}
            _archive.check_size(self.location, wanted.values(), len(rows))
            with lock, _archive.naming_damage(stamp):
                tree = _tree.nested({self.paths[name]: archive.read(name, own, rows) for name, own in wanted.items()})
            lengths = np.diff(self.bounds[start : stop + 1])
            return _transitions.flagged(tree, lengths, endings(start, stop), False, self.legend)

        def listing(start: int, stop: int) -> Listing:
            lengths = np.diff(self.bounds[start : stop + 1])
            return Listing({"num_steps": lengths, "ending": endings(start, stop), "has_filler": False}, decode)

        return listing


def segments_of(stamp: Stamp, archive: Archive, headers: Mapping[str, ArrayHeader]) -> Iterator[Segment]:
    count = headers["terminals"].rows or 0
    fields = {name: header for name, header in headers.items() if header.is_readable}
    if uneven := sorted(name for name in KEYS | fields.keys() if name not in fields or fields[name].rows != count):
        raise _MalformedError(f"{uneven[0]} does not have numbers in each of the {count:,} rows of terminals")
    marks = archive.marks("terminals", fields["terminals"])
    if np.count_nonzero(marks) > _MOST_EPISODES:
        raise _MalformedError("it is past the limit of 8 million episodes")
    ends = np.flatnonzero(marks) + 1
    if (marks[ends - 1] == 1).all():  # Otherwise the ends do not say all that it holds.
        del fields["terminals"]
    paths = _names.free_paths({name: _path_of(name) for name in headers})
    bounds = np.unique(np.concatenate([[0], ends, [count]]))
    # All else, such as qpos and qvel, is the simulator's own state.
    unseen = (
        _tree.name_of(paths[name])
        for name in fields.keys() - {"observations", "actions"}
        if len(fields[name].shape) < 3
    )
    yield FlatFile(
        location=stamp.location,
        stamps=(stamp,),
        num_episodes=len(bounds) - 1,
        num_steps=count,
        stored_bytes=stamp.size,
        decoded_bytes=sum(header.nbytes for header in fields.values()),
        split="val" if _files.basename(stamp.location).lower().endswith("-val.npz") else None,
        legend=_roles.with_state(Legend(), (), unseen),
        opening=archive.opening,
        fields=fields,
        paths=paths,
        unreadable=tuple(paths[name] for name, header in headers.items() if not header.is_readable),
        bounds=bounds,
        is_cut_off=count not in ends,
    )
