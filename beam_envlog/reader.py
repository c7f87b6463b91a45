"""A stand-in for `envlogger.reader` that is faster, and that can be pickled.

Replace `from envlogger import reader` with `from beam_envlog import reader`.
"""

import bisect
import copy
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar, overload

import dm_env

from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats.envlogger import _specs
from beam_envlog._formats.envlogger._shard import Shard, ShardReader
from beam_envlog._read._planning import make_plan
from beam_envlog._system import _files
from beam_envlog._system._files import PathLike
from beam_envlog.errors import DamageError, UsageError

__all__ = ["Reader", "StepData"]

T = TypeVar("T")
_STEP_TYPES = {int(step_type): step_type for step_type in dm_env.StepType}
_OPTIONS = ReadOptions()


class StepData(NamedTuple):
    """One logged step, with the action that led to it."""

    timestep: dm_env.TimeStep
    action: Any
    custom_data: Any = None


class _Items(Sequence[T]):
    """A sequence whose slices are lists, as in EnvLogger."""

    _count: int
    _cursor = 0

    def _item(self, position: int) -> T:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, position: int) -> T: ...
    @overload
    def __getitem__(self, position: slice) -> list[T]: ...
    def __getitem__(self, position: int | slice) -> T | list[T]:
        if isinstance(position, slice):
            return [self._item(number) for number in range(self._count)[position]]
        if not -self._count <= (number := operator.index(position)) < self._count:
            raise IndexError(f"Index {position} is out of range for {self._count:,} items.")
        return self._item(number % self._count)

    def __iter__(self) -> Iterator[T]:
        return map(self._item, range(self._count))

    def __next__(self) -> T:
        if self._cursor >= self._count:
            raise StopIteration
        self._cursor += 1
        return self._item(self._cursor - 1)


@functools.lru_cache(maxsize=4)  # An episode does not keep its chunk, or a list of episodes would pin one for each.
def _open(shard: Shard, first_index: int, last_episode: int) -> ShardReader:
    return ShardReader(shard, last_episode + 1, first_index, _OPTIONS, True)


class _ShardSteps(_Items[StepData]):
    """The steps of one episode, or of one shard."""

    def __init__(self, shard: Shard, first_index: int, start: int, stop: int, last_episode: int) -> None:
        self._arguments = shard, first_index, start, stop, last_episode
        self._start, self._count = start, stop - start

    def __reduce__(self) -> tuple[Any, ...]:
        return _ShardSteps, self._arguments

    def _open(self) -> ShardReader:
        shard, first_index, _, _, last_episode = self._arguments
        return _open(shard, first_index, last_episode)

    def _item(self, position: int) -> StepData:
        return self._step(self._open().step(self._start + position))

    def __iter__(self) -> Iterator[StepData]:
        return map(self._step, self._open().steps(self._start, self._start + self._count))

    def _step(self, value: Any) -> StepData:
        try:
            step_type, reward, discount, observation = value[0]
            return StepData(dm_env.TimeStep(_STEP_TYPES[step_type], reward, discount, observation), *value[1:3])
        except (TypeError, ValueError, LookupError):
            folder = _files.shown(self._arguments[0].files.folder)
            raise DamageError(f"{folder}: holds records that are not steps, so it cannot be read as a log.") from None


class _OverShards(_Items[T]):
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._first_indices = list(itertools.accumulate((shard.num_episodes for shard in shards), initial=0))
        self._count = self._first_indices[-1]

    def _locate(self, episode: int) -> tuple[Shard, int, int]:
        place = bisect.bisect_right(self._first_indices, episode) - 1
        return self._shards[place], self._first_indices[place], episode - self._first_indices[place]


class _Episodes(_OverShards[Sequence[StepData]]):
    def _item(self, position: int) -> Sequence[StepData]:
        shard, first_index, number = self._locate(position)
        start, stop = shard.index().bounds[number : number + 2].tolist()
        return _ShardSteps(shard, first_index, start, stop, number)


class _EpisodeMetadata(_OverShards[Any]):
    def _item(self, position: int) -> Any:
        shard, first_index, number = self._locate(position)
        return _open(shard, first_index, shard.num_episodes - 1).metadata(number)


class _Steps(_OverShards[StepData]):
    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(shards)
        self._first_steps = list(itertools.accumulate((shard.num_steps for shard in shards), initial=0))
        self._count = self._first_steps[-1]

    def _item(self, position: int) -> StepData:
        place = bisect.bisect_right(self._first_steps, position) - 1
        shard, step = self._shards[place], position - self._first_steps[place]
        episode = int(shard.index().bounds.searchsorted(step, "right")) - 1
        return _ShardSteps(shard, self._first_indices[place], step, step + 1, episode)[0]

    def __iter__(self) -> Iterator[StepData]:
        for shard, first_index in zip(self._shards, self._first_indices):
            yield from _ShardSteps(shard, first_index, 0, shard.num_steps, shard.num_episodes - 1)


class Reader:
    """Reads a log step by step, with the values and types that EnvLogger's reader gives.

    The reader and its episodes hold no open file. They pickle as a few numbers a shard, and open the log again
    wherever they land.
    """

    def __init__(self, data_directory: PathLike, *, backend: Any = None) -> None:
        if backend is not None and getattr(backend, "name", None) != "RIEGELI":
            raise UsageError(f"Only EnvLogger's Riegeli backend can be read, not {backend!r}.")
        plan = make_plan(data_directory)
        for source in plan.sources:
            if not source.is_log:
                name = _files.shown(source.location)
                raise UsageError(f"{name}: this is a {source.format} dataset, not a log. Use open_episodes for it.")
        plan.warn()
        shards = [span.segment for span in plan.episodes.spans if isinstance(span.segment, Shard)]
        self._metadata = plan.sources[0].metadata or {}
        self._episodes, self._steps, self._episode_metadata = (
            _Episodes(shards),
            _Steps(shards),
            _EpisodeMetadata(shards),
        )

    @property
    def episodes(self) -> Sequence[Sequence[StepData]]:
        """Each episode is a sequence of `StepData`. Slices are lists."""
        return self._episodes

    @property
    def steps(self) -> Sequence[StepData]:
        """The steps of all episodes, end to end."""
        return self._steps

    def episode_metadata(self) -> Sequence[Any]:
        """What `episode_fn` gave for each episode, or None."""
        return self._episode_metadata

    def metadata(self) -> Any:
        """The log's own metadata, with its encoded specs."""
        return self._metadata

    def observation_spec(self) -> Any:
        """A nest of dm_env specs, as for the next three. None if the log has no specs."""
        return self._spec("observation")

    def action_spec(self) -> Any:
        return self._spec("action")

    def reward_spec(self) -> Any:
        return self._spec("reward")

    def discount_spec(self) -> Any:
        return self._spec("discount")

    def _spec(self, name: str) -> Any:
        return _specs.to_dm_env(_specs.encoded_spec(self._metadata, name))

    def copy(self) -> Self:
        """An independent reader. Threads can also share one."""
        return copy.deepcopy(self)

    def close(self) -> None:
        """Does nothing, as no file is open. Episodes stay readable."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
