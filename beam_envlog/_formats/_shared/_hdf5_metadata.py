"""What an HDF5 file holds besides the rows of its episodes, and the limit on the memory that all of that takes."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from beam_envlog._formats._reader import Planning
from beam_envlog._formats._segment import LostSegment
from beam_envlog._formats._shared import _hdf5, _names
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._system import _files
from beam_envlog._system._limits import MAX_DATASET_VALUES, MAX_METADATA_GROWTH
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, Error, _MalformedError

T = TypeVar("T")
Entries = Iterable[tuple[Names, Any]]
_SAMPLED_EPISODES = 8
_JSON_BYTES = 32  # A number of a dataset's metadata takes this much on its way into the manifest.
_BESIDE_ACTIONS = ("obs", "observations", "states", "env_states", "rewards")
_lock = threading.Lock()


@functools.lru_cache(maxsize=64)
def _growth_in(plan_id: str) -> dict[str, int]:
    """By how much the metadata of each file in a plan exceeds that file. The empty name has the total."""
    return {"": 0}


class Allowance:
    """Counts the bytes of a file's names, attributes and metadata arrays.

    They may take as much as the file does, and a margin more. All files of one `planning` share that margin.
    """

    def __init__(self, stamp: Stamp, planning: Planning | None = None) -> None:
        self.stamp, self.spent, self._planning = stamp, 0, planning

    def spend(self, size: int) -> None:
        self.spent += size
        if (growth := self.spent - self.stamp.size) <= 0:
            return
        name, margin = _files.shown(self.stamp.location), f"{MAX_METADATA_GROWTH >> 20} MiB"
        remedy = "which is the limit. Remove the largest arrays that have no row for each step"
        if growth > MAX_METADATA_GROWTH:
            raise DamageError(f"{name}: its metadata takes over {margin} more than the whole file, {remedy}.")
        if self._planning:
            with _lock:
                known = _growth_in(self._planning.id)
                known[""] += growth - known.get(name, 0)
                known[name] = growth
            if known[""] > MAX_METADATA_GROWTH:  # No one file is to blame, so this is no damage that can be skipped.
                raise Error(
                    f"{name}: with it, the sources' metadata takes over {margin} more than their files, {remedy}."
                )

    def spend_on_episodes(self, episodes: Sequence[T], read: Callable[[T, "Allowance"], object]) -> int:
        """Counts the metadata that workers will `read`, and gives its bytes for each episode.

        A sample stands for all episodes, unless it shows that they might be past the limit.
        """

        def spent_on(chosen: Sequence[T], allowance: Allowance) -> int:
            before = allowance.spent
            for episode in chosen:
                with contextlib.suppress(_MalformedError, *_hdf5.LIBRARY_ERRORS):  # Reading will say so, or skip it.
                    read(episode, allowance)
            return (allowance.spent - before) // max(len(chosen), 1)

        mean = spent_on(sample_of(episodes), Allowance(self.stamp))
        return mean if mean * len(episodes) <= self.stamp.size else spent_on(episodes, self)


def sample_of(episodes: Sequence[T]) -> Sequence[T]:
    return episodes[:: max(1, len(episodes) // _SAMPLED_EPISODES)]


def attributes(node: Any, allowance: Allowance, passed_over: frozenset[str] = frozenset()) -> list[tuple[Names, Any]]:
    return [((name,), value) for name, value in _hdf5.attributes(node, allowance.spend, passed_over).items()]


def gathered(
    stated: Entries, arrays: Mapping[Names, Any], nodes: Mapping[Names, Any], allowance: Allowance, **made: Any
) -> dict[str, Any]:
    """Metadata from values that are `stated`, from the datasets `arrays`, and from the attributes of `nodes`."""
    if arrays:
        allowance.spend(sum(map(_hdf5.bytes_when_read, arrays.values())))
    count = _hdf5.library().h5a.get_num_attrs
    noted = {names: node for names, node in nodes.items() if node is not None and count(node)}
    if noted:
        made["attributes"] = {"/".join(names): _hdf5.attributes(node, allowance.spend) for names, node in noted.items()}
    return _names.nested_apart([*stated, *((names, _hdf5.read(node)) for names, node in arrays.items())], made)


def of_dataset(
    stated: Entries, arrays: Iterable[tuple[Names, Any]], nodes: Mapping[Names, Any], allowance: Allowance
) -> dict[str, Any]:
    """As `gathered`, for what belongs to no episode. That goes into a manifest, and so has a lower limit."""
    listed = list(arrays)
    counts = [(_hdf5.num_values(node), names) for names, node in listed]
    if (total := sum(count for count, _ in counts)) > MAX_DATASET_VALUES:
        raise _MalformedError(
            f"its arrays that belong to no episode have {total:,} values, and the limit is {MAX_DATASET_VALUES:,}. "
            f"Remove the largest, {'/'.join(max(counts)[1])}"
        )
    allowance.spend(total * _JSON_BYTES + sum(_hdf5.bytes_when_read(node) for _, node in listed))
    return gathered([*stated, *((names, _hdf5.read(node)) for names, node in listed)], {}, nodes, allowance)


def beside_episodes(
    root: Any, is_episode: Callable[[Names], bool], allowance: Allowance
) -> tuple[dict[Names, Any], list[str]]:
    """The groups and datasets that belong to no episode, and the names of groups that are episodes in all but name."""
    nodes = _hdf5.nodes(root, allowance.spend, is_episode)
    rows: dict[Names, set[int | None]] = {}  # These are of the arrays that would go with a group's actions.
    for names, node in _hdf5.datasets_among(nodes).items():
        for depth in (depth for depth, name in enumerate(names) if depth and name in _BESIDE_ACTIONS):
            rows.setdefault(names[:depth], set()).add(_hdf5.num_rows(node))
    strays = {
        names[:-1]
        for names, node in _hdf5.datasets_among(nodes).items()
        if names[-1] == "actions"
        and (count := _hdf5.num_rows(node))
        and {count, count + 1} & rows.get(names[:-1], set())
    }
    rest = {names: node for names, node in nodes.items() if not any(names[:n] in strays for n in range(len(names) + 1))}
    return rest, sorted(map("/".join, strays))


def misnamed(location: str, strays: Sequence[str], pattern: str, **more: Any) -> list[LostSegment]:
    """Stands in for episodes that the format's own library would not find, so that none is left out in silence."""
    if not strays:
        return []
    cause = f"{strays[0]} holds an episode, and is not named as one. Rename it to {pattern}"
    ids = [f"{_files.basename(location)}/{name}" for name in strays]
    return [LostSegment.of(location, len(strays), None, cause, ids=ids, **more)]
