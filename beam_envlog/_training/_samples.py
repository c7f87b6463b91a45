"""The map-style dataset that `Episodes.samples` gives, and its batches."""

import copy
import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._normalizing._normalizer import Normalizer
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._training import _normalizing, _weights
from beam_envlog._training._collating import Finisher
from beam_envlog._training._fields import AskedField, Fields
from beam_envlog._training._frame_cache import FrameCache
from beam_envlog._training._gathering import Gathered, Gatherer
from beam_envlog._training._loading import Loader
from beam_envlog._training._meanings import Meanings, of_stored
from beam_envlog._training._order import Order, Pool
from beam_envlog._training._results import ResultLoader
from beam_envlog._training._stacking import Stacker
from beam_envlog._training._weights import Weights
from beam_envlog.errors import DataWarning, UsageError
from beam_envlog.operations._converting._pictures import ResizeImages

_TASK_BYTES = 2 << 20  # Small batches are gathered together, up to this size.
_TASK_SAMPLES = 16_384
_OBJECT_BYTES = 4096
_LOT_OF_LARGE_SAMPLES = 16
Batch = dict[str, Array]


class _NoNormalizerError(UsageError, AttributeError):
    """Loaders that look through a dataset's attributes expect no other error."""


class Samples:
    """One sample for each row that has a real action, in the order of episodes and rows. `Episodes.samples` makes it.

    It is a map-style dataset for PyTorch or grain as it is. Threads may share it, and it may be forked or pickled.

        len(samples), samples[123]["action"]
    """

    def __init__(
        self,
        plan: Plan,
        indices: Array,
        fields: Fields,
        resize: ResizeImages | None,
        scratch_bytes: int | None,
        results: ResultLoader | None = None,
        wish: _normalizing.Wish | None = None,
    ) -> None:
        """`indices` are those of the source episodes. Without `results`, the plan's operations only say roles."""
        loader = results or Loader(plan.episodes, fields)
        self._loader, self._asked, self._finish = loader, fields, Finisher(fields.each)
        self._plan, self._indices, self._fields = plan, indices, fields.each
        self._frames = FrameCache(fields.each, resize, loader.lengths, scratch_bytes)
        self._gatherer, self._stacker = Gatherer(loader, fields, self._frames), Stacker(fields.each, resize)
        if slow := [own for own in fields.slow if not (own.brings_neighbours and self._frames.holds_all(own.name))]:
            warnings.warn(slow[0].advice, DataWarning, stacklevel=4)
        self._slots = results.chosen if results else loader.indices.searchsorted(indices)
        self._counts = (loader.lengths - loader.has_filler)[self._slots]
        self._ends = self._counts.cumsum()
        self._firsts, self._size = self._ends - self._counts, int(self._counts.sum())
        self._resize = resize
        self._applier: _normalizing.Applier | None = None
        if wish:
            self._applier = _normalizing.Applier(_normalizing.normalizer_of(self, wish), fields.each)

    @property
    def normalizer(self) -> Normalizer:
        """It does what `relative` and `normalize` do to these samples, and undoes it."""
        if not self._applier:
            raise _NoNormalizerError("These samples are as they are stored. Give `normalize=` or `relative=`.")
        return self._applier.normalizer

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        # grain stores this text in its checkpoints, and refuses one whose text differs.
        return f"<{self._size:,} samples of {', '.join(field.name for field in self._fields)}>"

    def __getitem__(self, position: int) -> dict[str, Any]:
        episode = self._ends.searchsorted(number := self._number(position), "right")
        gathered = self._gatherer.gather_one(self._slots.item(episode), number - self._firsts.item(episode))
        return self._finish(self._stacker.sample(self._applier(gathered) if self._applier else gathered, 0))

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        """Several samples for less than each alone. PyTorch's `DataLoader` calls it."""
        if not len(positions):
            return []
        gathered = self._gather(np.array(list(map(self._number, positions))))
        return [self._finish(self._stacker.sample(gathered, number)) for number in range(len(positions))]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._size))

    def _number(self, position: int) -> int:
        if not -self._size <= (number := operator.index(position)) < self._size:
            raise IndexError(f"There is no sample {position}: there are {self._size:,}.")
        return number % self._size

    def _gather(self, numbers: Array) -> Gathered:
        positions = self._ends.searchsorted(numbers, "right")
        gathered = self._gatherer.gather(self._slots[positions], numbers - self._firsts[positions])
        return self._applier(gathered) if self._applier else gathered

    @functools.cached_property
    def _meanings(self) -> Meanings:
        """Its numbers are by the episodes of the samples, as `_episodes_of` gives them."""
        if isinstance(self._loader, ResultLoader):
            return self._loader.meanings
        return of_stored(self._plan, self._indices, self._plan.operations)

    def _episodes_of(self, numbers: Array) -> Array:
        return np.asarray(self._ends.searchsorted(numbers, "right"))

    def _with_fields(self, fields: Sequence[AskedField]) -> "Samples":
        """For some of the same fields, which may have other offsets. The two share all that has been read."""
        made, each = copy.copy(self), tuple(fields)
        vars(made).update(
            _fields=each,
            _finish=Finisher(each),
            _applier=self._applier and _normalizing.Applier(self._applier.normalizer, each),
            _stacker=Stacker(each, self._resize),
            _gatherer=Gatherer(self._loader, self._asked._replace(each=each), self._frames),
        )
        return made

    def _lots(self, numbers: Array) -> Iterator[tuple[Array, Gathered]]:
        """Goes through these samples, a few megabytes at a time."""
        are_small = all(field.is_kept and not field.picture for field in self._fields)
        size = _samples_in_a_task(self._fields) if are_small else _LOT_OF_LARGE_SAMPLES
        lots = (numbers[start : start + size] for start in range(0, len(numbers), size))
        return ((own, self._gather(own)) for own in lots)

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epochs: int | None = None,
        start: int = 0,
        share: tuple[int, int] = (0, 1),
        weights: Weights | None = None,
        threads: int = 2,
        transform: Callable[[Batch, np.random.Generator], Any] | None = None,
    ) -> Iterator[Any]:
        """Yields full batches, of all samples shuffled anew in each epoch. Each value has the batch as its first axis.

            for step, batch in enumerate(samples.batches(64, seed=0, start=done), done): ...

        Args:
            batch_size: Samples in a batch. Those that would not fill one for every learner sit that epoch out.
            seed: The order depends only on the data, on this, and on the other arguments but `threads`.
            epochs: By default the batches never end.
            start: The number of the first batch, to go on from a checkpoint. The earlier ones cost nothing.
            share: `(rank, count)` for one of several learners. All get equally many batches, of different samples.
            weights: Each source's share of the samples, by the path that was passed or by the end of its own. Sources
                that run out start again, until the last has been given `epochs` times.
            threads: Threads that read and decode ahead.
            transform: `transform(batch, rng)` is called on those threads, and gives the batch to yield. The NumPy
                generator depends only on the seed and the batch's number, in which learners take turns.
        """
        least = {"batch_size": 1, "seed": 0, "epochs": 1, "start": 0, "threads": 1}
        for name, value in zip(least, (batch_size, seed, 1 if epochs is None else epochs, start, threads)):
            if not isinstance(value, int | np.integer) or value < least[name]:
                raise UsageError(f"{name} must be a whole number from {least[name]} up, not {value!r}.")
        if not 0 <= share[0] < share[1]:
            raise UsageError(f"share is (rank, count) with 0 <= rank < count, not {share}.")
        if transform is not None and not callable(transform):
            raise UsageError(f"transform is a function of a batch and a generator, not {transform!r}.")
        order = Order(self._size, batch_size, share, seed, epochs, () if weights is None else self._pools(weights))
        if not order.steps_in_a_round or order.num_steps == 0:
            raise UsageError(
                f"There are {self._size:,} samples, and one batch for each learner takes {order.step_size:,}. Use a "
                "smaller batch_size."
            )

        def make(task: tuple[int, int]) -> list[Any]:
            made = self._stacker.batches(self._gather(order.samples(*task)), batch_size)
            if transform is None:
                return made
            return [_transformed(transform, own, seed, n * share[1] + share[0]) for n, own in enumerate(made, task[0])]

        tasks = _tasks(order, start, 1 if transform else self._batches_in_a_task(batch_size))
        return (batch for made in _files.ahead(make, tasks, threads, threads + 1) for batch in made)

    def _pools(self, weights: Weights) -> list[Pool]:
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
        return max(1, _samples_in_a_task(self._fields) // batch_size)


def _samples_in_a_task(fields: Sequence[AskedField]) -> int:
    size = sum((field.dtype.itemsize if field.dtype else _OBJECT_BYTES) * field.offsets.size for field in fields)
    return max(1, min(_TASK_BYTES // max(size, 1), _TASK_SAMPLES))


def _transformed(transform: Callable[[Batch, np.random.Generator], Any], batch: Batch, seed: int, number: int) -> Any:
    result = transform(batch, np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(number,))))
    if result is None:
        raise UsageError("`transform=` gave None. Return the batch from it, also if it changes that in place.")
    return result


def _tasks(order: Order, start: int, most: int) -> Iterator[tuple[int, int]]:
    """Runs of batches, each within one round."""
    while order.num_steps is None or start < order.num_steps:
        stop = min(start + most, (start // order.steps_in_a_round + 1) * order.steps_in_a_round)
        yield start, (start := min(stop, order.num_steps or stop))
