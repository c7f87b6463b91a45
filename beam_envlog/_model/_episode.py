"""The element that every reader gives, every transform takes and every writer stores."""

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._model import (
    _columns,
    _episode_keys,
    _facts,
    _group_statements,
    _groups,
    _naming,
    _roles,
    _rows,
    _stream_steps,
    _tasks,
    _tree,
)
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import ENDINGS, FINAL_STEPS, WHOLE
from beam_envlog._model._lazy_steps import encoded_again
from beam_envlog._model._legend import FLAGS, METADATA, Legend, Note
from beam_envlog._model._tree import Tree
from beam_envlog.errors import UsageError

_NOTHING: frozenset[str] = frozenset()
_LAST = np.array([-1])
_COMPARED = ("index", "id", "first_step", "num_steps", "ending", "has_filler", "total_reward", "metadata")
_REPLACEABLE = ("steps", "metadata", "index", "id", "ending", "split", "final_step", "fps", "names", "roles", "groups")


class Episode:
    """One trajectory: immutable, compared by value, and pickled with its own data alone.

        Episode({"observation": [[0.0], [0.5]], "action": [1, 0]}, id="run/0")

    Args:
        steps: Nested dicts and tuples of arrays, each shaped `[T, ...]`. They are copied.
        index: The position among all episodes of the sources.
        id: A name that survives moves and appends. Splits and samples are drawn by it. Writers number the episodes
            that have neither an index nor an id.
        metadata: Any nested value.
        ending: "terminated", "truncated" or "unfinished". By default "terminated" if the final row has
            `is_terminal`, else "truncated" if it has `is_last`.
        final_step: "filler" or "action". By default "filler" if the final row has `is_last`, and no action or reward.
    """

    __slots__ = ("_block", "_slot", "_stated", "_steps")

    def __init__(
        self,
        steps: Mapping[Any, Any],
        *,
        index: int = 0,
        id: str | None = None,
        metadata: Any = None,
        ending: str | None = None,
        final_step: str | None = None,
    ) -> None:
        columns, count = _checked(steps, None)
        if final_step is None:
            has_filler = _facts.flag_at(columns, "is_last", _LAST) & _facts.blank_rows(columns, _LAST)
        else:
            has_filler = np.array([_one_of("final_step", FINAL_STEPS, final_step) == "filler"])
        facts = _facts.new_facts(
            1,
            index=int(index),
            id=str(index if id is None else id),
            is_named=id is not None or index != 0,
            metadata=[copy.deepcopy(metadata)],
            num_steps=count,
            total_reward=_facts.total_rewards(
                _facts.row_rewards(columns.get("reward")), np.array([0, count]), has_filler
            ),
            ending=_one_of("ending", ENDINGS, ending) if ending else _facts.flagged_endings(columns, _LAST),
            has_filler=has_filler,
        )
        self._block, self._slot = Block(facts, columns, Legend()), 0
        self._steps: Any = None
        self._stated: frozenset[str] = _NOTHING  # It has "fps" and "names" once the caller has given those.

    @classmethod
    def from_rollout(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any = None,
        *,
        terminated: bool = False,
        infos: Any = None,
        metadata: Any = None,
        index: int = 0,
        id: str | None = None,
        fps: float | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
    ) -> "Episode":
        """Makes an episode of what a loop over `env.step` collects, and adds discounts and flags.

        Each of the first three is an array, a dict of arrays, or a list with a nested value for each step.

            Episode.from_rollout([[0.0], [0.5], [1.0]], actions=[1, 1], rewards=[0, 1], terminated=True)

        Args:
            observations: T + 1 of them, or T if the closing one was not recorded.
            actions: T of them.
            rewards: T of them.
            terminated: Whether the environment ended the episode. Otherwise it is truncated.
            infos: One for each observation, or for each action. They become `custom_data`.
            fps: Steps a second.
            names: The names of the dimensions of vectors, such as `{"action": ["shoulder", "gripper"]}`.
        """
        steps, final_step = as_steps(observations, actions, rewards, infos, bool(terminated))
        episode = cls(steps, index=index, id=id, metadata=metadata, final_step=final_step)
        meaning = {name: value for name, value in (("fps", fps), ("names", names)) if value is not None}
        return view(block_of(episode.replace(**meaning)), 0) if meaning else episode

    @classmethod
    def from_streams(
        cls,
        streams: Mapping[str, tuple[Any, Any]],
        *,
        clock: str | float | None = None,
        max_age: float | None = None,
        latency: Mapping[str, float] | None = None,
        held: Sequence[str] = (),
        terminated: bool = False,
        metadata: Mapping[str, Any] | None = None,
        index: int = 0,
        id: str | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
    ) -> "Episode":
        """Makes an episode of sensors and commands that each have their own times.

        A row has each stream's last value at or before its time. Rows run from when every stream has begun until an
        observation ends. The metadata gets each stream's `greatest_age`, `repeated_rows` and `unused_stamps`, and
        `cut_time`. Each value of `reward` is added to one row, and is not repeated.

            Episode.from_streams({"observation/state": ([0.0, 0.1], [[1.0], [2.0]]), "action": ([0.0], [5])}, clock=10)

        Args:
            streams: For each field, its times in seconds and a value for each. Values may be JPEG or PNG bytes.
            clock: The field that has a row for each value, or rows a second. By default the first camera. A frame
                that it dropped is repeated.
            max_age: An observation that is older than so many seconds raises `DamageError`. By default a quarter of a
                second, or three of its periods if that is more.
            latency: For a field, how many seconds before its times it shows the world.
            held: The fields that hold for any time, besides `action` and text.
            terminated: Whether the environment ended the episode. Otherwise it is truncated.
            names: The names of the dimensions of vectors.
        """
        steps, found, fps = _stream_steps.aligned_steps(streams, clock, max_age, latency or {}, held, bool(terminated))
        if not isinstance(metadata, Mapping | None) or found.keys() & (metadata or {}).keys():
            raise UsageError(f"`metadata=` must be a dict without the keys {', '.join(found)}, which aligning adds.")
        episode = cls(steps, index=index, id=id, metadata={**(metadata or {}), **found}, final_step="action")
        return view(block_of(episode.replace(fps=fps, names=names)), 0)

    def _fact(self, name: str) -> Any:
        return self._block.values(name)[self._slot]

    @property
    def index(self) -> int:
        """The position among all episodes of the sorted sources, before any filter."""
        return int(self._fact("index"))

    @property
    def id(self) -> str:
        """`<shard folder>/<number in that shard>`. A piece of a cut episode adds `#<its first step>`.

        Where sources would give equal ids, those start with the folders that tell them apart.
        """
        return self._block.ids[self._slot]

    @property
    def key(self) -> str:
        """A hash of the numbers that it had when it was first read, without pictures, text, times and counters.

        It is the same under any path, name and task, and stays through every operation and output.
        """
        key = self._fact("key")
        return key[0]()[key[1]] if isinstance(key, tuple) else key or _episode_keys.keys_of(block_of(self))[0]

    @property
    def source(self) -> str:
        """The log or dataset that the episode first came from. If Python made it, that is the one it was written to."""
        return str(self._fact("source"))

    @property
    def split(self) -> str | None:
        """The split that it had in its dataset. None for a log."""
        split: str | None = self._fact("split")
        return split

    @property
    def metadata(self) -> Any:
        """What was logged for the episode as a whole, or None."""
        return self._fact("metadata")

    @property
    def num_steps(self) -> int:
        """The number of rows, the final one included."""
        return int(self._fact("num_steps"))

    @property
    def total_reward(self) -> float:
        """The undiscounted sum of every number in `reward`."""
        return float(self._fact("total_reward"))

    @property
    def ending(self) -> str:
        """One of "terminated", "truncated" and "unfinished"."""
        return str(self._fact("ending"))

    @property
    def final_step(self) -> str:
        """It is "filler" if the last row holds only the closing observation, or "action" if every row has one."""
        return "filler" if self._fact("has_filler") else "action"

    @property
    def fps(self) -> float | None:
        """Steps a second, or None if its source does not say."""
        return self._block.legend.fps

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """For each field whose dimensions have names, those names."""
        columns, named = self._block.episode_columns(self._slot), self._block.legend.dimension_names
        return {name: own for name, own in named.items() if _tree.find(columns, name)}

    @property
    def roles(self) -> dict[str, str]:
        """For each field that has one: "state", "action", "camera", or "depth" for a depth map or a mask."""
        return _roles.of_columns(self._block.legend, _tree.pruned(self._block.episode_columns(self._slot)) or {})

    @property
    def groups(self) -> dict[str, dict[str, _groups.DimensionGroup]]:
        """For each vector whose dimensions are in groups, those by their names."""
        columns = self._block.episode_columns(self._slot)
        known = ((name, _groups.named(own)) for name, own in self._block.legend.groups.items())
        return {name: {group.name: group for group in own} for name, own in known if own and _tree.find(columns, name)}

    @property
    def steps(self) -> Any:
        """The fields, nested as logged. Each leaf is a read-only array shaped `[num_steps, ...]`.

        A field of encoded pictures is decoded when you first take it out. To decode only some rows, `slice` first.
        """
        if self._steps is None:
            self._steps = self._block.episode_steps(self._slot)
        return self._steps

    def with_steps(self, **fields: Any) -> "Episode":
        """Returns a copy with these top-level fields added or replaced. None removes a field."""
        return self.replace(steps={**self._block.episode_columns(self._slot), **fields})

    def replace(self, **changes: Any) -> "Episode":
        """Returns a copy with other values for some attributes.

        It takes `steps`, `metadata`, `index`, `id`, `ending`, `final_step`, `split`, `fps`, `names`, `roles` and
        `groups`. The last two are as for `SetRoles` and `SetGroups`, or as `roles` and `groups` give them.
        If the number of rows changes, the flags move to the first and the last. `names` replaces those of all fields.
        A vector that gets other values loses its names and groups, and an episode that gets other rows than a run of
        its own loses its rate, unless you give them.
        """
        if unknown := changes.keys() - set(_REPLACEABLE):
            raise TypeError(f"replace() takes {', '.join(_REPLACEABLE)}, not {min(unknown)}.")
        block = block_of(self)
        facts: dict[str, Any] = {name: [changes[name]] for name in ("metadata", "index", "split") if name in changes}
        if "ending" in changes:
            facts["ending"] = [_one_of("ending", ENDINGS, changes["ending"])]
        if changes.get("id", self.id) != self.id:
            facts |= {"id": [str(changes["id"])], "first_step": [WHOLE], "is_named": [True]}
        block = block.replace(**facts)
        if "steps" in changes:
            block = self._with_columns(block, changes["steps"])
        if changes.get("final_step") is not None:
            has_filler = _one_of("final_step", FINAL_STEPS, changes["final_step"]) == "filler"
            block = _rows.with_totals(block.replace(has_filler=has_filler))
        stated = self._stated | (changes.keys() & {"fps", "names"})
        return view(block.replace(legend=self._legend_after(block, changes, stated)), 0, stated)

    def _legend_after(self, block: Block, changes: Mapping[str, Any], stated: frozenset[str]) -> Legend:
        legend, new_tasks = block.legend, []
        if "metadata" in changes:
            new_tasks += _tasks.changed_places(self.metadata, changes["metadata"], (METADATA,))
        if "steps" in changes:
            new_tasks += _tasks.changed_places(self._block.episode_columns(self._slot), block.columns)
            legend = _naming.still_true(legend, self._block.episode_columns(self._slot), block.columns, stated)
        legend = functools.reduce(_tasks.with_task_set, new_tasks, legend)
        if "fps" in changes:
            legend = legend.with_value("fps", None if changes["fps"] is None else _naming.checked_fps(changes["fps"]))
        if "names" in changes:
            names = _naming.checked_names(block.columns, changes["names"] or {})
            legend = legend.with_dimension_names(dict.fromkeys(legend.dimension_names, ()) | names)
        if changes.get("roles"):
            _naming.require_fields(block.columns, changes["roles"], "a role")
            legend = _roles.overruled(legend, block.columns, _roles.checked(changes["roles"]))
        if changes.get("groups"):
            statements = _group_statements.of_python(changes["groups"])
            _naming.require_fields(block.columns, _group_statements.fields_of(statements), "groups")
            legend = _group_statements.applied(legend, block.columns, statements)
        return legend

    def _with_columns(self, block: Block, steps: Any) -> Block:
        old = block.columns
        columns, count = _checked(encoded_again(steps, self._steps), old)
        reward = columns.get("reward")
        if count == block.num_rows:
            if reward is None or _columns.equal(reward, old.get("reward")):
                return block.with_columns(columns)
            return _rows.with_totals(block.with_rows(columns))
        is_marked = _facts.flag_at(columns, "is_last", _LAST) | ("is_last" not in old)
        is_marked |= any(len(column) != count for _, column in _tree.leaves(columns.get("is_last")))
        has_filler = block.fact("has_filler") & is_marked & _facts.blank_rows(columns, _LAST)
        columns |= {name: np.zeros(count, old[name].dtype) for name in FLAGS[:3] if name in columns and name in old}
        changed = _rows.with_flags(
            block.with_rows(columns, num_steps=count, has_filler=has_filler), *_rows.edges_of(block)
        )
        return changed if reward is None else _rows.with_totals(changed)

    def slice(self, start: int | None = None, stop: int | None = None) -> "Episode":
        """Returns these rows as a whole episode. If it stops early it is truncated, and its last row has an action.

        episode.slice(10, 50).steps["is_first"][0]  # True
        """
        rows = range(self.num_steps)[start:stop]
        if not rows:
            raise UsageError(f"Rows {start} to {stop} of an episode of {self.num_steps} steps are none. Keep some.")
        return view(_rows.whole_slice(block_of(self), rows.start, rows.stop), 0, self._stated)

    def __reduce__(self) -> tuple[Any, ...]:
        block = block_of(self)
        facts = [self.key if name == "key" and self._fact(name) else self._fact(name) for name in _facts.DTYPES]
        return _restore, (facts, block.trees[0], block.legend, block.unread_rewards)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episode):
            return NotImplemented
        return (
            all(_columns.equal(self._fact(name), other._fact(name)) for name in _COMPARED)
            and self._block.legend.rows == other._block.legend.rows
            and _columns.equal(self.steps, other.steps)
        )

    def __hash__(self) -> int:
        return hash((self.index, self.id, self.num_steps))

    def __repr__(self) -> str:
        return f"Episode(index={self.index}, id={self.id!r}, num_steps={self.num_steps})"


def view(block: Block, slot: int, stated: frozenset[str] = _NOTHING) -> Episode:
    episode = Episode.__new__(Episode)
    episode._block, episode._slot, episode._steps, episode._stated = block, slot, None, stated
    return episode


def block_made_of(made: Episode, given: Episode) -> Block:
    """The block of what a function made. If it was built from nothing, it gets the split, and the names and rate that
    hold.
    """
    block, known = block_of(made), given._block.legend
    if not made.source:
        block = block.replace(source=given.source, split=made.split or given.split, key=[given._fact("key")])
    if made._stated or not (known.fps or known.notes) or block.legend != Legend():
        return block
    kept = {name: Note(dimensions=own.dimensions, role=own.role, groups=own.groups) for name, own in known.notes}
    legend = Legend().with_value("fps", known.fps).with_notes(kept)
    return block.replace(legend=_naming.still_true(legend, given._block.episode_columns(given._slot), block.columns))


def episodes_of(block: Block) -> Iterator[Episode]:
    return map(view, itertools.repeat(block), range(len(block)))


def place_of(episode: Any) -> tuple[Block, int]:
    """The block that an episode is a view of, and its slot there."""
    if not isinstance(episode, Episode):
        raise UsageError(
            f"Expected an Episode, but an earlier transform gave {type(episode).__name__}. "
            "Return episode.replace(...) or episode.with_steps(...) from it."
        )
    return episode._block, episode._slot


def block_of(episode: Episode) -> Block:
    """A block of this episode alone."""
    block, slot = place_of(episode)
    return block if len(block) == 1 else block.take([slot])


def _restore(values: list[Any], columns: Tree, legend: Legend, unread_rewards: Array | None) -> Episode:
    facts = _facts.new_facts(1, **{name: [value] for name, value in zip(_facts.DTYPES, values)})
    return view(Block(facts, _tree.map_leaves(_columns.frozen, columns), legend, unread_rewards), 0)


def _checked(steps: Any, old: Tree) -> tuple[dict[Any, Any], int]:
    """Columns that the caller can no longer change, and their rows. Flags may still have the rows of `old`."""
    if not isinstance(steps, Mapping):
        raise UsageError(f"An episode's steps are a dict of arrays, not {type(steps).__name__}.")

    def own(path: _tree.Path, column: Array) -> Array:
        known = _tree.get(old, path)
        is_ours = isinstance(known, np.ndarray) and np.may_share_memory(column, known)
        return column if is_ours else _columns.private_copy(column)

    columns = _tree.map_paths(own, _columns.as_columns(steps))
    leaves = list(_tree.leaves(columns))
    fresh = [(path, column) for path, column in leaves if not _is_old_flag(path, column, old)] or leaves
    lengths = {len(column): path for path, column in fresh}
    if len(lengths) > 1:
        found = " but ".join(f"{_tree.name_of(path)} has {length}" for length, path in list(lengths.items())[:2])
        raise UsageError(f"All fields of an episode need the same number of steps: {found}.")
    if not lengths or 0 in lengths:
        raise UsageError("An episode needs at least one field and one step.")
    return columns, next(iter(lengths))


def _is_old_flag(path: _tree.Path, column: Array, old: Tree) -> bool:
    return path[0] in FLAGS[:3] and _columns.equal(column, _tree.get(old, path))


def _one_of(name: str, choices: tuple[str, ...], value: str) -> str:
    if value not in choices:
        raise UsageError(f"{name} is one of {', '.join(choices)}, not {value!r}.")
    return value


def as_steps(observations: Any, actions: Any, rewards: Any, infos: Any, terminated: bool) -> tuple[Tree, str]:
    """The steps, and what the final one is."""
    given = {"observations": observations, "actions": actions, "rewards": rewards, "infos": infos}
    columns = {name: _columns.as_columns(value) for name, value in given.items()}
    counts = {name: {len(column) for _, column in _tree.leaves(tree)} for name, tree in columns.items()}
    if len(counts["actions"]) != 1 or counts["actions"] == {0}:
        raise UsageError("A rollout needs at least one action, and as many in each of its fields.")
    (count,) = counts["actions"]
    rows = max(counts["observations"], default=0)
    allowed = {"observations": [{count}, {count + 1}], "rewards": [{count}, set()], "infos": [{count}, {rows}, set()]}
    for name, choices in allowed.items():
        if counts[name] not in choices:
            wanted = " or ".join(sorted({str(*choice) for choice in choices if choice}))
            raise UsageError(f"A rollout of {count} actions needs {wanted} {name}, not {max(counts[name], default=0)}.")

    discount = np.ones(count, np.float32)
    discount[-1] = not terminated
    moves = {"action": columns["actions"], "reward": columns["rewards"], "discount": discount}
    custom_data = columns["infos"]
    if rows > count:
        moves = _tree.map_leaves(_columns.extended, moves)
        if counts["infos"] == {count}:  # Each info came with the observation that its action led to.
            custom_data = _columns.from_values([None, *_columns.to_values(custom_data, count)])
    flags = _rows.new_flags(np.array([0, rows]), np.array([terminated]))
    steps = {"observation": columns["observations"], **moves, **flags, "custom_data": custom_data}
    return steps, "filler" if rows > count else "action"
