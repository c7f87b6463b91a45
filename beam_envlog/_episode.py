"""The element that every reader gives, every transform takes and every writer stores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog import _columns, _tree
from beam_envlog._columns import Array
from beam_envlog._tree import Tree
from beam_envlog.errors import UsageError

ENDINGS = ("terminated", "truncated", "unfinished")


class Content(NamedTuple):
    """What decoding adds to an episode."""

    columns: Tree  # images are still encoded here
    total_reward: float
    ending: str
    padded: bool  # the final row holds filler in the fields of `Provenance.filled`


class Decoded(NamedTuple):
    """Neighbouring episodes, decoded together. They share `columns` if each field has one type throughout."""

    columns: Tree
    separate: list[Tree] | None
    bounds: list[int]
    total_rewards: list[float]
    endings: list[str]
    padded: list[bool]

    def content(self, slot: int) -> Content:
        if self.separate is not None:
            columns = self.separate[slot]
        else:
            columns = _sliced(self.columns, slice(self.bounds[slot], self.bounds[slot + 1]), dict)
        return Content(columns, self.total_rewards[slot], self.endings[slot], self.padded[slot])


class Block:
    """Decodes some episodes when the first of them is looked into, so a filter on metadata decodes nothing."""

    __slots__ = ("_decode", "_decoded", "_visible", "origin")

    def __init__(self, decode: Callable[[], Decoded], run: object) -> None:
        self._decode: Callable[[], Decoded] | None = decode
        self._decoded: Decoded | None = None
        self._visible: Tree = None
        # Tells a writer which episodes were read in one sweep, and which share memory.
        self.origin = (run, object())

    def decoded(self) -> Decoded:
        if decode := self._decode:
            self._decoded = decode()
            self._decode = None  # it holds on to the reader's buffers
        assert self._decoded is not None
        return self._decoded

    def shared_steps(self, slot: int) -> Tree:
        """A short cut to `Episode.steps`, or None if the episodes do not share their columns."""
        decoded = self.decoded()
        if self._visible is None:
            self._visible = _tree.pruned(decoded.columns) or False
        rows = slice(decoded.bounds[slot], decoded.bounds[slot + 1])
        return _sliced(self._visible, rows, _tree.ReadOnlyDict) if self._visible else None


def _sliced(tree: Tree, rows: slice, mapping: type[dict[Any, Any]]) -> Tree:
    if type(tree) is dict:
        return mapping({k: v[rows] if type(v) is np.ndarray else _sliced(v, rows, mapping) for k, v in tree.items()})
    if type(tree) is tuple:
        return tuple([_sliced(child, rows, mapping) for child in tree])
    return None if tree is None else tree[rows]


class Provenance(NamedTuple):
    source: str = ""
    split: str | None = None
    rows: str = "rlds"  # what a row is: "rlds", "logged", "transitions", "rllib" or "windows"
    filled: tuple[str, ...] = ("action", "reward", "discount")  # the fields that a padded final row has no value for


class Episode:
    """One trajectory: immutable, compared by value, and pickled with its own data alone.

    Args:
        steps: Nested dicts and tuples of arrays, each shaped `[T, ...]`.
        index: The position among all episodes of the sources.
        id: A name that survives moves and appends. Splits and samples are drawn by it.
        metadata: Any nested value.
        ending: "terminated", "truncated" or "unfinished". By default "terminated" if the final row has
            `is_terminal`, else "truncated" if it has `is_last`.
    """

    __slots__ = (
        "_block", "_content", "_id", "_index", "_metadata", "_num_steps", "_origin", "_provenance", "_slot", "_steps",
    )  # fmt: skip

    _block: Block | None
    _content: Content | None
    _origin: tuple[object, object] | None
    _slot: int
    _steps: Any

    def __init__(
        self,
        steps: Mapping[Any, Any],
        *,
        index: int = 0,
        id: str | None = None,
        metadata: Any = None,
        ending: str | None = None,
    ) -> None:
        columns, self._num_steps = _checked(steps)
        self._index, self._id, self._metadata = int(index), str(index) if id is None else id, metadata
        self._provenance = Provenance()
        content = infer_content(columns)
        self._content = content._replace(ending=_ending(ending or content.ending))
        self._block = self._steps = self._origin = None

    @property
    def index(self) -> int:
        """The position among all episodes of the sorted sources, before any filter."""
        return self._index

    @property
    def id(self) -> str:
        """`<shard folder>/<number in that shard>`. A piece of a cut episode adds `#<its first step>`."""
        return self._id

    @property
    def source(self) -> str:
        """The log that the episode came from."""
        return self._provenance.source

    @property
    def split(self) -> str | None:
        """The split that it had in its dataset. None for a log."""
        return self._provenance.split

    @property
    def metadata(self) -> Any:
        """What was logged for the episode as a whole, or None."""
        return self._metadata

    @property
    def num_steps(self) -> int:
        """The number of rows, the final one included."""
        return self._num_steps

    @property
    def total_reward(self) -> float:
        """The undiscounted sum of every number in `reward`."""
        return self._loaded().total_reward

    @property
    def ending(self) -> str:
        """One of "terminated", "truncated" and "unfinished"."""
        return self._loaded().ending

    @property
    def steps(self) -> Any:
        """The fields, nested as logged. Each leaf is a read-only array shaped `[num_steps, ...]`."""
        if self._steps is None:
            shared = self._block and self._block.shared_steps(self._slot)
            self._steps = shared or _public(self._loaded().columns) or _tree.ReadOnlyDict()
        return self._steps

    def with_steps(self, **fields: Any) -> "Episode":
        """Returns a copy with these top-level fields added or replaced. None removes a field."""
        return self.replace(steps={**self._loaded().columns, **fields})

    def replace(self, **changes: Any) -> "Episode":
        """Returns a copy with another `steps`, `metadata`, `index`, `id`, `ending` or `split`."""
        if unknown := changes.keys() - {"steps", "metadata", "index", "id", "ending", "split"}:
            raise TypeError(f"replace() takes steps, metadata, index, id, ending and split, not {min(unknown)}.")
        content, num_steps = self._loaded(), self._num_steps
        if "steps" in changes:
            columns, num_steps = _checked(changes["steps"])
            if self._steps is not None:
                columns = _tree.map_paths(self._still_encoded, columns)
            padded = content.padded if num_steps == self._num_steps else content.padded and has_filler(columns)
            reward, total = columns.get("reward"), content.total_reward
            if reward is not None and not _columns.equal(reward, content.columns.get("reward")):
                total = _earned(columns, num_steps - padded, self._provenance.rows == "logged")
            content = Content(columns, total, content.ending, padded)
        copy = self._derive(content._replace(ending=_ending(changes.get("ending", content.ending))), num_steps)
        copy._index, copy._id = int(changes.get("index", self._index)), changes.get("id", self._id)
        copy._metadata = changes.get("metadata", self._metadata)
        if "split" in changes:
            copy._provenance = self._provenance._replace(split=changes["split"])
        return copy

    def _still_encoded(self, path: _tree.Path, column: Array) -> Any:
        """Puts back the encoded form of images that were looked at and left as they were."""
        return _tree.get(self._loaded().columns, path) if _tree.get(self._steps, path) is column else column

    def _loaded(self) -> Content:
        if self._content is None:
            assert self._block is not None
            self._content = self._block.decoded().content(self._slot)
        return self._content

    def _derive(self, content: Content, num_steps: int, rows: str | None = None) -> "Episode":
        """The same episode with other content, which is taken on trust."""
        provenance = self._provenance._replace(rows=rows) if rows else self._provenance
        episode = view(self._index, self._id, self._metadata, num_steps, provenance, None, 0)
        episode._content, episode._origin = content, self._origin
        return episode

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self._index, self._id, self._metadata, self._num_steps, tuple(self._provenance)
        return _restore, (*fields, tuple(self._loaded()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episode):
            return NotImplemented
        return (
            (self._index, self._id, self._num_steps) == (other._index, other._id, other._num_steps)
            and self.ending == other.ending
            and _columns.equal(self._metadata, other._metadata)
            and _columns.equal(self.steps, other.steps)
        )

    def __hash__(self) -> int:
        return hash((self._index, self._id, self._num_steps))

    def __repr__(self) -> str:
        return f"Episode(index={self._index}, id={self._id!r}, num_steps={self._num_steps})"


def view(
    index: int, id: str, metadata: Any, num_steps: int, provenance: Provenance, block: Block | None, slot: int
) -> Episode:
    """An episode whose content is one slot of a block."""
    episode = Episode.__new__(Episode)
    episode._index, episode._id, episode._metadata, episode._num_steps = index, id, metadata, num_steps
    episode._provenance, episode._block, episode._slot = provenance, block, slot
    episode._origin = block.origin if block else None
    episode._content = episode._steps = None
    return episode


def _restore(
    index: int, id: str, metadata: Any, num_steps: int, provenance: tuple[Any, ...], content: tuple[Any, ...]
) -> Episode:
    episode = view(index, id, metadata, num_steps, Provenance(*provenance), None, 0)
    episode._content = Content(_tree.map_leaves(_columns.frozen, content[0]), *content[1:])
    return episode


def _public(tree: Tree) -> Tree:
    if isinstance(tree, dict):
        kept = [(key, value) for key, child in tree.items() if (value := _public(child)) is not None]
        return _tree.ReadOnlyDict(kept) if kept else None
    if isinstance(tree, tuple):
        return _tree.pruned(tuple(map(_public, tree)), _tree.ReadOnlyDict)
    return _columns.decoded(tree) if tree is not None and tree.dtype.hasobject else tree


def _checked(steps: Any) -> tuple[dict[Any, Any], int]:
    if not isinstance(steps, Mapping):
        raise UsageError(f"An episode's steps are a dict of arrays, not {type(steps).__name__}.")
    columns = _columns.as_columns(steps)
    lengths = {len(column): path for path, column in _tree.leaves(columns)}
    if len(lengths) > 1:
        found = " but ".join(f"{_tree.name_of(path)} has {length}" for length, path in list(lengths.items())[:2])
        raise UsageError(f"All fields of an episode need the same number of steps: {found}.")
    if not lengths or 0 in lengths:
        raise UsageError("An episode needs at least one field and one step.")
    return columns, next(iter(lengths))


def _ending(ending: str) -> str:
    if ending not in ENDINGS:
        raise UsageError(f"An ending is one of {', '.join(ENDINGS)}, not {ending!r}.")
    return ending


def infer_content(columns: Tree) -> Content:
    """Works out the facts of an episode from rows in RLDS's alignment."""
    ending = "truncated" if _final_flag(columns, "is_last") else "unfinished"
    ending = "terminated" if _final_flag(columns, "is_terminal") else ending
    return Content(columns, sum_rewards(columns.get("reward")), ending, has_filler(columns))


def _final_flag(columns: Tree, name: str) -> bool:
    column = columns.get(name)
    return isinstance(column, np.ndarray) and column.ndim == 1 and bool(column[-1])


def has_filler(columns: Tree) -> bool:
    return bool(filler_rows(columns, np.array([-1]))[0])


def filler_rows(columns: Tree, rows: Array) -> Array:
    """Which of these rows are marked last and hold no action or reward. Other people's RLDS often holds both."""
    is_last = columns.get("is_last")
    if not isinstance(is_last, np.ndarray) or is_last.ndim != 1:
        return np.zeros(len(rows), bool)
    filler = is_last[rows].astype(bool)
    for _, column in _tree.leaves((columns.get("action"), columns.get("reward"))):
        filler &= _columns.is_zero(column[rows])
    return filler


def sum_rewards(reward: Tree) -> float:
    columns = [column for _, column in _tree.leaves(reward)]
    return sum_episode_rewards(reward, [0, len(columns[0])])[0] if columns else 0.0


def sum_episode_rewards(reward: Tree, bounds: Sequence[int] | Array) -> list[float]:
    """Each sum depends on that episode's rows alone, down to the last bit."""
    edges = np.asarray(bounds)
    totals, filled = np.zeros(len(edges) - 1), edges[1:] > edges[:-1]
    with np.errstate(all="ignore"):
        for _, column in sorted(_tree.leaves(reward), key=lambda leaf: _tree.name_of(leaf[0])):
            if filled.any():
                totals[filled] += np.add.reduceat(_row_sums(column), edges[:-1][filled])
    result: list[float] = totals.tolist()
    return result


def _row_sums(column: Array) -> Array:
    if column.dtype != object:
        return np.asarray(column.reshape(len(column), -1).sum(axis=1, dtype=np.float64))
    numeric = (np.ndarray, np.generic)
    return np.array([_row_sums(np.ravel(value)).sum() if isinstance(value, numeric) else 0.0 for value in column])


def piece(episode: Episode, start: int, stop: int) -> Episode:
    """Rows `start` to `stop` as an episode of their own. Only the last piece has the episode's ending."""
    content, stop = episode._loaded(), min(stop, episode.num_steps)
    is_end = stop == episode.num_steps
    columns = _columns.as_columns(_tree.map_leaves(lambda column: column[start:stop], content.columns))
    padded = content.padded and is_end
    total = _earned(columns, stop - start - padded, episode._provenance.rows == "logged" and start == 0)
    result = episode._derive(Content(columns, total, content.ending if is_end else "unfinished", padded), stop - start)
    result._id = piece_id(episode.id, start)
    return result


def _earned(columns: Tree, stop: int, skip_first: bool) -> float:
    return sum_rewards(_tree.map_leaves(lambda column: column[skip_first:stop], columns.get("reward")))


def piece_id(id: str, first_step: int) -> str:
    whole, offset = split_id(id)
    return f"{whole}#{offset + first_step}"


def split_id(id: str) -> tuple[str, int]:
    """The id of the uncut episode, and the step at which this piece of it starts."""
    whole, mark, offset = id.rpartition("#")
    return (whole, int(offset)) if mark and offset.isascii() and offset.isdigit() and len(offset) < 16 else (id, 0)
