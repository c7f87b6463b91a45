"""The map-style dataset that `Episodes.samples` gives, and its batches."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._training import _weights
from beam_envlog._training._fields import Fields
from beam_envlog._training._frame_cache import FrameCache
from beam_envlog._training._gathering import Gathered, Gatherer
from beam_envlog._training._loading import Loader
from beam_envlog._training._order import Order, Pool
from beam_envlog._training._stacking import Stacker
from beam_envlog.errors import UsageError
from beam_envlog.operations._converting._pictures import ResizeImages

_TASK_BYTES = 2 << 20  # Small batches are gathered together, up to this size.
_TASK_SAMPLES = 16_384
_OBJECT_BYTES = 4096


class Samples:
    """One sample for each row that has a real action, in the order of episodes and rows. `Episodes.samples` makes it.

    It is a map-style dataset for PyTorch or grain as it is. Threads may share it, and it may be forked or pickled.

        len(samples), samples[123]["action"]
    """

    def __init__(
        self, plan: Plan, indices: Array, fields: Fields, resize: ResizeImages | None, scratch_bytes: int | None
    ) -> None:
        loader = Loader(plan.episodes, fields)
        self._plan, self._indices, self._fields = plan, indices, fields.each
        self._frames = FrameCache(fields.each, resize, loader.lengths, scratch_bytes)
        self._gatherer, self._stacker = Gatherer(loader, fields, self._frames), Stacker(fields.each, resize)
        self._slots = loader.indices.searchsorted(indices)
        self._counts = (loader.lengths - loader.has_filler)[self._slots]
        self._ends = self._counts.cumsum()
        self._firsts, self._size = self._ends - self._counts, int(self._counts.sum())

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        # grain stores this text in its checkpoints, and refuses one whose text differs.
        return f"<{self._size:,} samples of {', '.join(field.name for field in self._fields)}>"

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self._stacker.sample(self._gather(np.array([self._number(position)])), 0)

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        """Several samples for less than each alone. PyTorch's `DataLoader` calls it."""
        if not len(positions):
            return []
        gathered = self._gather(np.array(list(map(self._number, positions))))
        return [self._stacker.sample(gathered, number) for number in range(len(positions))]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._size))

    def _number(self, position: int) -> int:
        if not -self._size <= (number := operator.index(position)) < self._size:
            raise IndexError(f"There is no sample {position}: there are {self._size:,}.")
        return number % self._size

    def _gather(self, numbers: Array) -> Gathered:
        positions = self._ends.searchsorted(numbers, "right")
        return self._gatherer.gather(self._slots[positions], numbers - self._firsts[positions])

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epochs: int | None = None,
        start: int = 0,
        share: tuple[int, int] = (0, 1),
        weights: Mapping[str, float] | None = None,
        threads: int = 2,
    ) -> Iterator[dict[str, Array]]:
        """Yields full batches, of all samples shuffled anew in each epoch. Each value has the batch as its first axis.

            for step, batch in enumerate(samples.batches(64, seed=0, start=done), done): ...

        Args:
            batch_size: Samples in a batch. Those that would not fill one for every learner sit that epoch out.
            seed: The order depends only on the data, on this, and on the other arguments but `threads`.
            epochs: By default the batches never end.
            start: The number of the first batch, to go on from a checkpoint. The earlier ones cost nothing.
            share: `(rank, count)` for one of several learners. All get equally many batches, of different samples.
            weights: Each source's share of the samples, by the end of its path. Sources that run out start again,
                until the last has been given `epochs` times.
            threads: Threads that read and decode ahead.
        """
        least = {"batch_size": 1, "seed": 0, "epochs": 1, "start": 0, "threads": 1}
        for name, value in zip(least, (batch_size, seed, 1 if epochs is None else epochs, start, threads)):
            if not isinstance(value, int | np.integer) or value < least[name]:
                raise UsageError(f"{name} must be a whole number from {least[name]} up, not {value!r}.")
        if not 0 <= share[0] < share[1]:
            raise UsageError(f"share is (rank, count) with 0 <= rank < count, not {share}.")
        order = Order(self._size, batch_size, share, seed, epochs, () if weights is None else self._pools(weights))
        if not order.steps_in_a_round or order.num_steps == 0:
            raise UsageError(
                f"There are {self._size:,} samples, and one batch for each learner takes {order.step_size:,}. Use a "
                "smaller batch_size."
            )

        def make(task: tuple[int, int]) -> list[dict[str, Array]]:
            return self._stacker.batches(self._gather(order.samples(*task)), batch_size)

        tasks = _tasks(order, start, self._batches_in_a_task(batch_size))
        return (batch for made in _files.ahead(make, tasks, threads, threads + 1) for batch in made)

    def _pools(self, weights: Mapping[str, float]) -> list[Pool]:
        pools = []
        for episodes, weight in _weights.by_source(self._plan, weights):
            is_own = np.isin(self._indices, episodes.indices()) & (self._counts > 0)
            if not is_own.any():
                raise UsageError(f"{', '.join(episodes.by_source())}: it has no samples. Give it the weight 0.")
            pools.append(Pool(self._firsts[is_own], self._counts[is_own].cumsum(), weight))
        return pools

    def _batches_in_a_task(self, batch_size: int) -> int:
        if any(not field.is_kept or field.picture for field in self._fields):
            return 1
        size = sum(
            (field.dtype.itemsize if field.dtype else _OBJECT_BYTES) * field.offsets.size for field in self._fields
        )
        return max(1, min(_TASK_BYTES // max(size, 1), _TASK_SAMPLES) // batch_size)


def _tasks(order: Order, start: int, most: int) -> Iterator[tuple[int, int]]:
    """Runs of batches, each within one round."""
    while order.num_steps is None or start < order.num_steps:
        stop = min(start + most, (start // order.steps_in_a_round + 1) * order.steps_in_a_round)
        yield start, (start := min(stop, order.num_steps or stop))
