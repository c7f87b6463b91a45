"""Episodes as a sequence, without Beam."""

import dataclasses
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._reader_function import ReaderArgument
from beam_envlog._formats._segment import Damaged, Empty, Item, ReadOptions, blocks_with_warnings
from beam_envlog._model import _facts, _splits, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, episodes_of, view
from beam_envlog._passes import _checking, _dimensions
from beam_envlog._passes._loop import Loop
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog._read._discovery import Sources
from beam_envlog._read._planning import make_plan
from beam_envlog._training import _fields, _sequences, _weights
from beam_envlog._training._samples import Samples
from beam_envlog.errors import DamageError, DataWarning, UsageError, _suggestion
from beam_envlog.operations._converting._pictures import ResizeImages
from beam_envlog.operations._picking._filtering import FilterEpisodes

_LIKE_RATES = 1.01  # Rates within this factor, such as 29.97 and 30, are one rate.


class _Picking(NamedTuple):
    """How some episodes were picked, as far as that decides which of their splits are trained on."""

    by_split: bool = False
    one_by_one: bool = False


_UNPICKED = _Picking()


class _NoSuchIdError(UsageError, KeyError):
    __str__ = UsageError.__str__


class Episodes(Sequence[Episode]):
    """The episodes of some sources as they stood when opened. `open_episodes` makes one.

    It holds no open file, so it can be pickled, shared by threads and inherited by forks. Indexing by a slice, or by a
    list of positions or of booleans, gives another `Episodes` and reads nothing.
    """

    def __init__(self, job_input: Plan, indices: range | Array, picking: _Picking = _UNPICKED) -> None:
        self._job_input, self._indices, self._picking = job_input, indices, picking

    def __len__(self) -> int:
        return len(self._indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return Episodes, (self._job_input, self._indices, self._picking)

    @functools.cached_property
    def _range(self) -> EpisodeRange:
        whole, indices = self._job_input.episodes, self._indices
        if isinstance(indices, range) and indices.step == 1:
            return whole.part(indices.start, indices.stop)
        return whole if self._is_in_order and len(indices) == whole.count else whole.only(np.asarray(indices))

    @functools.cached_property
    def _is_in_order(self) -> bool:
        indices = self._indices
        return indices.step > 0 if isinstance(indices, range) else bool((np.diff(indices) > 0).all())

    def __job_input__(self) -> tuple[Plan, bool]:
        """For writers and `ReadEpisodes`: what to read, and whether that gives each episode once and in order."""
        return dataclasses.replace(self._job_input, episodes=self._range), self._is_in_order

    @overload
    def __getitem__(self, position: int) -> Episode: ...
    @overload
    def __getitem__(self, position: slice | Sequence[int] | Array) -> "Episodes": ...
    def __getitem__(self, position: Any) -> "Episode | Episodes":
        if isinstance(position, slice):
            return Episodes(self._job_input, self._indices[position], self._picking)
        if np.ndim(position):
            chosen = np.asarray(position) if len(position) else np.zeros(0, np.int64)
            picking = self._picking if chosen.dtype == bool else self._picking._replace(one_by_one=True)
            return Episodes(self._job_input, np.asarray(self._indices, np.int64)[chosen], picking)
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no episode {position}: there are {len(self):,}.")
        return view(self._block_of(int(self._indices[position])).load(), 0)

    def _block_of(self, index: int) -> Block:
        (item,) = self._read_one(index)
        if isinstance(item, Damaged):
            raise DamageError(f"{item.cause} Leave out such episodes with .where('True'), or iterate.")
        if isinstance(item, Empty):
            raise UsageError(f"Episode {index} ({item.episode_id}) has no steps. Leave it out with .where('True').")
        return item

    def _read_one(self, index: int) -> Iterator[Item]:
        return self._job_input.episodes.part(index, index + 1).read(self._job_input.options, cached=True)

    def __iter__(self) -> Iterator[Episode]:
        if self._is_in_order:
            blocks = self._blocks()
        else:
            blocks = blocks_with_warnings(item for index in self._indices for item in self._read_one(int(index)))
        return itertools.chain.from_iterable(episodes_of(block.load()) for block in blocks)

    def _blocks(self) -> Iterator[Block]:
        return blocks_with_warnings(self._range.read(self._job_input.options))

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes>"

    def _among(self, indices: Iterable[Array]) -> "Episodes":
        return self[np.isin(np.asarray(self._indices), np.concatenate([np.zeros(0, np.int64), *indices]))]

    def where(self, condition: str | Callable[[Episode], Any]) -> "Episodes":
        """The episodes for which an expression or a function is true. It decodes only what the condition looks at.

        good = episodes.where("total_reward > 100")
        """
        options, tally = self._job_input.options, Tally()
        (operation,) = _checking.with_names_checked(self._job_input.episodes, options, [FilterEpisodes(condition)])
        loop = Loop([operation], tally)
        kept = self._among(result.fact("index") for block in self._blocks() for result in loop.run(block))
        _checking.after_pass(tally, None, [operation])
        picking = self._picking._replace(by_split=self._picking.by_split or _splits.are_named_in(operation.expressions))
        return Episodes(self._job_input, kept._indices, picking)  # noqa: SLF001

    @functools.cached_property
    def _by_id(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for block in self._blocks():
            for name, index in zip(block.ids, block.values("index")):
                found.setdefault(name, []).append(index)
        return found

    def by_id(self, id: str) -> Episode:
        """The episode with this id. The first call lists all ids, and decodes no steps.

        episodes.by_id(episodes[3].id) == episodes[3]
        """
        indices = self._by_id.get(id, [])
        if not indices:
            raise _NoSuchIdError(f"No episode has the id {id!r}. {_suggestion(id, list(self._by_id)[:10_000])}")
        if len(indices) > 1:
            raise UsageError(f"The episodes {indices} of different sources have the id {id!r}. Open one source.")
        return view(self._block_of(indices[0]), 0)

    def table(self) -> Any:
        """A pyarrow table with a row for each episode: its facts and its metadata.

        episodes.table().to_pandas().groupby("ending").total_reward.mean()
        """
        from beam_envlog._formats.parquet._tables import episode_table

        parts = [block.facts for block in self._blocks()]
        facts = {
            name: np.concatenate([np.zeros(0, dtype), *(part[name] for part in parts)])
            for name, dtype in _facts.DTYPES.items()
        }
        wanted = np.asarray(self._indices, np.int64)
        order = facts["index"].searchsorted(wanted[np.isin(wanted, facts["index"])])
        return episode_table(Block({name: values[order] for name, values in facts.items()}, {}, self._range.meaning))

    def samples(
        self,
        fields: Mapping[str, int | Iterable[int]] | Iterable[str],
        *,
        size: tuple[int, int] | None = None,
        cache_bytes: int | None = None,
        uneven: str | Iterable[str] = (),
    ) -> Samples:
        """A dataset for training, with one sample for each row that has a real action.

            samples = episodes.samples({"observation": [-1, 0], "action": range(50)})

        A sample is a flat dict by each field's full name, with `episode_index` and `step_index`. Of several splits it
        takes `train`, unless `open_episodes` or `where` has named the splits.

        Args:
            fields: Fields or groups, each with its offsets from the sample's row. A list of offsets gives a leading
                axis and a boolean `<name>_is_pad`, which is true where the nearest row stands in for one past either
                end. One number gives no axis. "task" is the task, wherever the source keeps it.
            size: Resizes pictures to this height and width, as `resize_images` does.
            cache_bytes: How much is kept in memory. By default 96 MiB with pictures, and otherwise 1 GiB.
            uneven: Fields or groups that a source may lack, or have in another shape. A missing value is None, and a
                batch of unlike values is an array of objects.
        """
        return self._for_training()._samples(fields, size, cache_bytes, _tree.as_names(uneven))  # noqa: SLF001

    def _samples(self, fields: _fields.Request, size: Any, cache_bytes: int | None, uneven: tuple[str, ...]) -> Samples:
        chosen, resize = self, None if size is None else _resizing(size)
        if cache_bytes is not None and cache_bytes < 0:
            raise UsageError(f"cache_bytes must be 0 or more, not {cache_bytes}.")
        options = self._job_input.options
        if options.alignment == "logged" or any(span.segment.legend.rows == "logged" for span in self._range.spans):
            raise UsageError("A logged row holds the action that led to it. For samples, leave `alignment=` out.")
        if not len(self):
            raise UsageError("There are no episodes to take samples from.")
        found = _fields.resolve(fields, self._range, options, cache_bytes, uneven, resize is not None)
        if resize and not any(field.is_picture for field in found.each):
            raise UsageError("`size=` resizes pictures, and none of the fields is one. Leave it out.")
        if any(field.offsets.any() for field in found.each):
            _require_one_rate([self._range])
        if options.skip_damaged:
            checked = dataclasses.replace(found.options, unused=(), located=())
            chosen = self._among(block.fact("index") for block in blocks_with_warnings(self._range.read(checked)))
            found = found._replace(options=dataclasses.replace(found.options, skip_damaged=False))
        self._refuse_unlike_names([field.name for field in found.each])
        for message in found.warnings:
            warnings.warn(message, DataWarning, stacklevel=3)
        return Samples(chosen.__job_input__()[0], np.asarray(chosen._indices, np.int64), found, resize)  # noqa: SLF001

    def _for_training(self) -> "Episodes":
        """Without the splits that are held out, unless they were named."""
        spans = self._range.spans
        every = {span.segment.split or _facts.DEFAULT_SPLIT for span in spans}
        if len(every) < 2 or self._picking.by_split or self._job_input.selection["split"] is not None:
            return self
        if self._picking.one_by_one:
            raise UsageError(
                f"The episodes that were picked by position are of the splits {' and '.join(sorted(every))}. Give "
                f"`split={_facts.DEFAULT_SPLIT!r}` to open_episodes and pick among those, or name all that you mean."
            )
        sources = {span.segment.source_name for span in spans}
        whole = (span.segment for span in self._job_input.episodes.spans)
        found = ((own.source_name, own.split) for own in whole if own.source_name in sources)
        wanted = every.intersection(_splits.for_training(found)) or _splits.for_training(("", own) for own in every)
        own = (span.indices for span in spans if (span.segment.split or _facts.DEFAULT_SPLIT) in wanted)
        return self._among(np.arange(indices.start, indices.stop) for indices in own)

    def _refuse_unlike_names(self, fields: Collection[str] | None) -> None:
        named = _dimensions.of_legends(self.__job_input__()[0].legends())
        _dimensions.refuse(entry for entry in named if fields is None or _tree.is_within(entry[0], fields))

    def _repeats(self) -> dict[int, int]:
        """How often each episode is here, for those that are here more than once."""
        if self._is_in_order:
            return {}
        indices, counts = np.unique(self._indices, return_counts=True)
        return dict(zip(indices[counts > 1].tolist(), counts[counts > 1].tolist()))

    def sample_batches(
        self,
        batch_size: int,
        sequence_length: int,
        *,
        seed: int | None = None,
        epochs: int | None = None,
        stride: int = 1,
        buffer_bytes: int | None = None,
        threads: int = 2,
        share: tuple[int, int] = (0, 1),
        mask: bool = False,
        pad: bool = False,
        weights: Mapping[str, float] | None = None,
    ) -> Iterator[dict[Any, Any]]:
        """Yields shuffled training batches, nested like `Episode.steps` with leaves `[batch, sequence, ...]`.

        No sequence crosses an episode, and without `pad` episodes shorter than `sequence_length` give none. Of
        several splits it takes `train`, unless `open_episodes` or `where` has named the splits.

        Args:
            batch_size: Sequences in a batch. Only the very last batch can be smaller.
            sequence_length: Steps in a sequence.
            seed: The same seed gives the same batches, for any number of threads.
            epochs: How often each sequence is given, for each time that its episode is here. By default the batches
                never end.
            stride: Steps between the starts of an episode's sequences.
            buffer_bytes: How much decoded data is held and mixed at a time, by default 1 GiB. Data that fits is decoded
                only once.
            threads: Threads that decode ahead.
            share: `(rank, count)` takes one of `count` equal parts of the sequences, for several learners. All get
                equally many batches, for which one that would be short repeats a sequence.
            mask: Adds `mask`, which is false on filler and padding. Leave those rows out of the loss.
            pad: Also starts sequences that run past an episode's end, filled with zeros. It implies `mask`.
            weights: Each source's share of the sequences, by the end of its path. Sources that run out start again,
                until the last has been given `epochs` times.
        """
        held, is_stated = _sequences.BUFFER_BYTES if buffer_bytes is None else buffer_bytes, buffer_bytes is not None
        settings = _sequences.Settings(
            batch_size, sequence_length, seed, epochs, stride, held, threads, share, mask, pad, is_stated
        )
        return self._for_training()._batches(settings, weights)  # noqa: SLF001

    def _batches(self, settings: _sequences.Settings, weights: Mapping[str, float] | None) -> Iterator[dict[Any, Any]]:
        self._refuse_unlike_names(self._job_input.options.fields)
        sources = [(self._range, 1.0)] if weights is None else _weights.by_source(self.__job_input__()[0], weights)
        if settings.sequence_length > 1:
            _require_one_rate([episodes for episodes, _ in sources])
        settings = dataclasses.replace(settings, repeats=self._repeats())
        return _sequences.sample(sources, self._job_input.options, settings)


def _require_one_rate(parts: Sequence[EpisodeRange]) -> None:
    """Neighbouring rows would otherwise lie further apart in time in some samples than in others."""
    by_rate = {rate: source for part in parts for rate, source in part.rates().items() if rate}
    if by_rate and max(by_rate) > _LIKE_RATES * min(by_rate):
        listed = ", ".join(f"{rate:g} in {source}" for rate, source in sorted(by_rate.items()))
        raise UsageError(
            f"The episodes have different rates: {listed}. The same number of rows would span different times. "
            f"Resample them first, as convert --resample {min(by_rate):g} does, or open each rate alone."
        )


def _resizing(size: Any) -> ResizeImages:
    if np.shape(size) != (2,) or not all(isinstance(side, int | np.integer) for side in size):
        raise UsageError(f"size is (height, width), not {size!r}.")
    return ResizeImages(int(size[0]), int(size[1]))


def open_episodes(
    sources: Sources,
    *,
    fields: Iterable[str] | None = None,
    alignment: str = "rlds",
    split: str | Iterable[str] | None = None,
    final_step: str = "auto",
    skip_damaged: bool = False,
    episode_ends: str | int | None = None,
    reader: ReaderArgument | None = None,
) -> Episodes:
    """Opens logs or datasets as one sequence of episodes.

        episodes = open_episodes("examples/cartpole", fields=["observation", "action"])

    Args:
        sources: A log, a dataset, a folder with such at any depth, a glob, or a list of these.
        fields: Names such as "observation/rgb" or "action". Other fields are not decoded.
        alignment: "rlds", or "logged" for rows as EnvLogger stored them.
        split: Only this split of a dataset, or these.
        final_step: "filler" or "action", for RLDS datasets that do not say what their final rows hold.
        skip_damaged: Iterating, selecting, sampling and writing leave out the episodes that damage touches, and say
            so. Those still count in `len`, and indexing one raises. `.where("True")` gives only the whole ones.
        episode_ends: For D4RL files whose flags mislead: "timeouts" alone, or the environment's limit of operations.
        reader: For a format of your own, a function or "module:function". It gets each path that the sources name or
            match, and gives its `Episode`, or None.
    """
    options = ReadOptions(None if fields is None else _tree.as_names(fields), alignment, skip_damaged)
    plan = make_plan(sources, final_step, episode_ends, reader)
    job_input = plan.job_input(options, split=split)
    plan.warn()
    job_input = dataclasses.replace(job_input, options=_checking.checked_fields(job_input.episodes, options))
    chosen = job_input.episodes
    return Episodes(
        job_input, range(chosen.start, chosen.stop) if chosen.count == chosen.stop - chosen.start else chosen.indices()
    )
