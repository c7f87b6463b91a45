"""Divides the sequences of `sample_batches` among several learners."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog.errors import UsageError

_MANY_EPISODES = 100  # With this many for each learner, shares of equal bytes are nearly equal in sequences too.


class Share(NamedTuple):
    episodes: EpisodeRange
    parts: Mapping[int, slice] = {}  # By index, its sequences of the episodes that a neighbour has some of.
    size: int = 0  # These two count sequences. They are 0 where nothing depends on them.
    largest_size: int = 0


def share_of(
    episodes: EpisodeRange,
    options: ReadOptions,
    share: tuple[int, int],
    count_sequences: Callable[[Block], Array],
    is_endless: bool,
) -> Share:
    """The shares are disjoint and complete, and differ by one sequence at most."""
    rank, count = share
    if not episodes.count:
        raise UsageError("There are no episodes to sample from.")
    if count == 1:
        return Share(episodes)
    counting_reads_all = options.skip_damaged or any(span.segment.lists_by_reading for span in episodes.spans)
    is_large = episodes.count >= _MANY_EPISODES * count
    if is_endless and counting_reads_all and is_large and len(shares := episodes.split(count)) == count:
        return Share(shares[rank])

    blocks = (block for block in episodes.read(options) if isinstance(block, Block))
    listed = [np.stack([block.fact("index"), count_sequences(block)]) for block in blocks]
    indices, counts = np.concatenate([np.zeros((2, 0), np.int64), *listed], axis=1)
    if (total := int(counts.sum())) < count:
        raise UsageError(f"There are {total} sequences for {count} learners. Use a smaller sequence_length or stride.")
    low, high, ends = rank * total // count, (rank + 1) * total // count, counts.cumsum()
    first, last = ends.searchsorted([low, high - 1], "right").tolist()
    starts = {int(indices[own]): int(ends[own] - counts[own]) for own in (first, last)}
    parts = {index: slice(max(low - start, 0), high - start) for index, start in starts.items()}
    return Share(episodes.only(indices[first : last + 1]), parts, high - low, -(-total // count))
