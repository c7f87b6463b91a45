"""The element that every reader gives, every transform takes and every writer stores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from beam_envlog._model import _columns, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._content import Block, Content, has_filler, infer_content, sum_rewards
from beam_envlog._model._tree import Tree
from beam_envlog.errors import UsageError

ENDINGS = ("terminated", "truncated", "unfinished")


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
