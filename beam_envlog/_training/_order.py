"""The order of batches. It is a function of a batch's number, so that no earlier batch is needed to find one."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_envlog._model._columns import Array

_MOST_SORTED = 1 << 16
_ROUNDS = 3
_LEAST_MIXED = 1024  # Weighted sources are mixed in blocks of at least this many samples.


def _random_numbers(key: tuple[int, ...], count: int) -> Array:
    """NumPy promises the raw numbers of a bit generator, unlike those of its other methods, for all its versions."""
    return np.asarray(np.random.PCG64([len(key), *key]).random_raw(count))


@functools.lru_cache(maxsize=8)
def _sorted_order(key: tuple[int, ...], size: int) -> Array:
    return _random_numbers(key, size).argsort(kind="stable")


def shuffled(positions: Array, size: int, key: tuple[int, ...]) -> Array:
    """What stands at some positions of the permutation of `range(size)` that a key stands for.

    A long one is never made. Its numbers are the cells of a square, whose rows and columns are shifted at random in
    turn, as in a Feistel network. Where that leads to a cell beyond `size`, it is done again.
    """
    if size <= _MOST_SORTED:
        return np.asarray(_sorted_order(key, size)[positions])
    side = math.isqrt(size - 1) + 1
    shifts = (_random_numbers(key, 2 * _ROUNDS * side) % side).astype(np.int64).reshape(-1, side)
    wrapped = np.arange(2 * side) % side

    def moved(cells: Array) -> Array:
        row = cells // side
        column = cells - row * side
        for shift in shifts:
            row, column = column, wrapped.take(row + shift.take(column))
        return np.asarray(row * side + column)

    found = moved(positions)
    while len(beyond := np.flatnonzero(found >= size)):
        found[beyond] = moved(found[beyond])
    return found


class Pool(NamedTuple):
    """The samples of one weighted source, as runs of the numbers of all samples."""

    firsts: Array
    ends: Array  # These count its samples up to the end of each run.
    weight: float

    def numbers(self, own: Array) -> Array:
        runs = self.ends.searchsorted(own, "right")
        return np.asarray(self.firsts[runs] + own - np.where(runs, self.ends[runs - 1], 0))


@dataclass(frozen=True)
class Order:
    """Each learner's batch number n is a part of step n, in which all learners get different samples."""

    size: int
    batch_size: int
    share: tuple[int, int]
    seed: int
    epochs: int | None
    pools: Sequence[Pool] = ()

    @property
    def step_size(self) -> int:
        return self.batch_size * self.share[1]

    @functools.cached_property
    def steps_in_a_round(self) -> int:
        """A round is an epoch, or with weights a block."""
        return -(-_LEAST_MIXED // self.step_size) if self.pools else self.size // self.step_size

    @functools.cached_property
    def num_steps(self) -> int | None:
        if self.epochs is None or not self.pools:
            return self.epochs and self.epochs * self.steps_in_a_round
        total = sum(pool.weight for pool in self.pools)
        return (
            round(max(self.epochs * int(pool.ends[-1]) * total / pool.weight for pool in self.pools)) // self.step_size
        )

    def samples(self, start: int, stop: int) -> Array:
        """Of this learner's batches from `start` to `stop`, which lie in one round, end to end."""
        number, first = divmod(start, self.steps_in_a_round)
        firsts = np.arange(first, first + stop - start) * self.step_size + self.share[0] * self.batch_size
        positions = (firsts[:, None] + np.arange(self.batch_size)).ravel()
        if not self.pools:
            return shuffled(positions, self.size, (self.seed, number))
        low, high = (step * self.steps_in_a_round for step in (number, number + 1))
        block = self._mixed(low * self.step_size, min(high, self.num_steps or high) * self.step_size)
        return np.asarray(block[shuffled(positions, len(block), (self.seed, number))])

    def _mixed(self, start: int, stop: int) -> Array:
        """The samples that the sources give from one draw to another. Each goes through epochs of its own."""
        parts = []
        for number, pool in enumerate(self.pools):
            # Each takes its part of the draws that the earlier ones left. So no count ever falls as the draws go on.
            part = pool.weight / sum(later.weight for later in self.pools[number:])
            low, high, size = int(start * part), int(stop * part), int(pool.ends[-1])
            start, stop = start - low, stop - high
            for epoch in range(low // size, -(-high // size)):
                positions = np.arange(max(low - epoch * size, 0), min(high - epoch * size, size))
                parts.append(pool.numbers(shuffled(positions, size, (self.seed, epoch, number))))
        return np.concatenate(parts)
