"""Episodes as a sequence, without Beam."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from beam_envlog._formats._segment import ReadOptions, field_names
from beam_envlog._model._episode import Episode
from beam_envlog._read import _sampling
from beam_envlog._read._discovery import Sources
from beam_envlog._read._plan import Plan, make_plan


class Episodes(Sequence[Episode]):
    """The episodes of some sources as they stood when opened. `open_episodes` makes one.

    It holds no open file, so it can be pickled, shared by threads and inherited by forks. A slice is another
    `Episodes`, and reads nothing.
    """

    def __init__(self, plan: Plan, options: ReadOptions, indices: range) -> None:
        self._plan, self._options, self._indices = plan, options, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, position: int) -> Episode: ...
    @overload
    def __getitem__(self, position: slice) -> "Episodes": ...
    def __getitem__(self, position: int | slice) -> "Episode | Episodes":
        if isinstance(position, slice):
            return Episodes(self._plan, self._options, self._indices[position])
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no episode {position}: there are {len(self):,}.")
        index = self._indices[position]
        return next(self._read(index, index + 1, None))

    def __iter__(self) -> Iterator[Episode]:
        if self._indices.step != 1:
            return (self[position] for position in range(len(self)))
        return self._read(self._indices.start, self._indices.stop, object())

    def _read(self, start: int, stop: int, run: object) -> Iterator[Episode]:
        for episode in self._plan.range(start, stop).read(self._options, run):
            assert isinstance(episode, Episode)
            if episode._block:
                episode._block.decoded()
            yield episode

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes>"

    def sample_batches(
        self,
        batch_size: int,
        sequence_length: int,
        *,
        seed: int | None = None,
        epochs: int | None = None,
        stride: int = 1,
        buffer_bytes: int = 1 << 30,
        threads: int = 2,
        share: tuple[int, int] = (0, 1),
    ) -> Iterator[dict[Any, Any]]:
        """Yields shuffled training batches, nested like `Episode.steps` with leaves `[batch, sequence, ...]`.

        No sequence crosses an episode, and episodes shorter than `sequence_length` give none.

        Args:
            batch_size: Sequences in a batch. Only the very last batch can be smaller.
            sequence_length: Steps in a sequence.
            seed: The same seed gives the same batches, for any number of threads.
            epochs: How often each sequence is given. By default the batches never end.
            stride: Steps between the starts of an episode's sequences.
            buffer_bytes: How much decoded data is held and mixed at a time. Data that fits is decoded only once.
            threads: Threads that decode ahead.
            share: `(rank, count)` takes one of `count` disjoint parts of the episodes, for several learners.
        """
        settings = _sampling.Settings(batch_size, sequence_length, seed, epochs, stride, buffer_bytes, threads, share)
        return _sampling.sample(self._plan, self._options, self._indices, settings)


def open_episodes(sources: Sources, *, fields: Iterable[str] | None = None, alignment: str = "rlds") -> Episodes:
    """Opens logs or datasets as one sequence of episodes.

    Args:
        sources: A log, a Parquet or RLDS dataset, a folder with such at any depth, a glob, or a list of these.
        fields: Names such as "observation/rgb" or "action". Other fields are not decoded.
        alignment: "rlds", or "logged" for rows as EnvLogger stored them.
    """
    options = ReadOptions(None if fields is None else field_names(fields), alignment)
    plan = make_plan(sources)
    plan.check(options)
    plan.warn()
    return Episodes(plan, options, range(plan.num_episodes))
