"""`Episodes`, the lazy dataset as Python users see it. It imports no Beam."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from beam_envlog._formats._reader_function import ReaderArgument
from beam_envlog._formats._segment import Damaged, Empty, blocks_with_warnings
from beam_envlog._model import _episode_keys, _facts, _splits, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, episodes_of, view
from beam_envlog._normalizing._normalizer import Normalizer
from beam_envlog._passes import _checking
from beam_envlog._passes._loop import Loop
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._results import Results
from beam_envlog._passes._tally import Tally
from beam_envlog._read._discovery import Sources
from beam_envlog._recipe._flags import with_reading_options
from beam_envlog._recipe._recipe import Recipe, operations_of_keywords
from beam_envlog._system._files import PathLike
from beam_envlog._training import _choosing, _fields, _normalizing, _sequences, _stepping, _weights
from beam_envlog._training._choosing import Picking
from beam_envlog._training._results import prepared
from beam_envlog._training._samples import Samples
from beam_envlog._training._weights import Weights
from beam_envlog.errors import DamageError, UsageError, _suggestion
from beam_envlog.operations._converting._pictures import ResizeImages
from beam_envlog.operations._editing._describing import SetRoles
from beam_envlog.operations._editing._reordering import Reorder
from beam_envlog.operations._operation import Operation
from beam_envlog.operations._picking._filtering import FilterEpisodes
from beam_envlog.operations._picking._scored import scoring_for

_LISTED_IDS = 3
_UNPICKED = Picking()


class _NoSuchIdError(UsageError, KeyError):
    __str__ = UsageError.__str__


class Episodes(Sequence[Episode]):
    """A lazy dataset: some sources as they stood when opened, and the operations to apply. `open_episodes` makes one.

    It holds no open file, so it can be pickled, shared by threads and inherited by forks. Indexing by a slice, or by a
    list of positions or of booleans, gives another `Episodes`.
    """

    def __init__(self, results: Results, picks: range | Array | None = None, picking: Picking = _UNPICKED) -> None:
        self._results, self._picks, self._picking = results, picks, picking

    def __len__(self) -> int:
        return len(self._results.origins if self._picks is None else self._picks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Episodes, (self._results, self._picks, self._picking)

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes>"

    @functools.cached_property
    def _positions(self) -> Array:
        """Among the results of the plan."""
        picks = range(len(self)) if self._picks is None else self._picks
        return np.arange(picks.start, picks.stop, picks.step) if isinstance(picks, range) else picks

    @functools.cached_property
    def _is_in_order(self) -> bool:
        return self._picks is None or bool((np.diff(self._positions) > 0).all())

    @functools.cached_property
    def _plan(self) -> Plan:
        """It gives each of the episodes once, and in the order of the sources."""
        return self._results.plan if self._picks is None else self._results.plan_of(np.unique(self._positions))

    def __plan__(self) -> tuple[Plan, Array | None]:
        """For writers and `ReadEpisodes`. If the episodes repeat or are in another order, it also gives their
        indices.
        """
        if self._is_in_order:
            return self._plan, None
        return self._results.plan, self._results.origins[self._positions]

    @overload
    def __getitem__(self, position: int) -> Episode: ...
    @overload
    def __getitem__(self, position: slice | Sequence[int] | Array) -> "Episodes": ...
    def __getitem__(self, position: Any) -> "Episode | Episodes":
        if isinstance(position, slice):
            picks = range(len(self)) if self._picks is None else self._picks
            return Episodes(self._results, picks[position], self._picking)
        if isinstance(position, Sequence | np.ndarray) and np.ndim(position) == 1:
            chosen = np.asarray(position) if len(position) else np.zeros(0, np.int64)
            picking = self._picking if chosen.dtype == bool else self._picking._replace(one_by_one=True)
            return Episodes(self._results, self._positions[chosen], picking)
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no episode {position}: there are {len(self):,}.")
        return view(self._block_at(int(self._positions[position])).load(), 0)

    def _block_at(self, position: int) -> Block:
        plan, index = self._results.plan, int(self._results.origins[position])
        item = next(plan.episodes.part(index, index + 1).read(plan.options, cached=True))
        if isinstance(item, Damaged):
            raise DamageError(f"{item.cause} Leave out such episodes with .where('True'), or iterate.")
        if isinstance(item, Empty):
            raise UsageError(f"Episode {index} ({item.episode_id}) has no steps. Leave it out with .where('True').")
        if not plan.operations and not plan.options.max_episode_steps:
            return item
        ((_, block),) = self._results.blocks(np.array([position]), cached=True)
        return block

    def __iter__(self) -> Iterator[Episode]:
        if self._is_in_order:
            found = self._blocks()
        else:
            found = (own for one in self._positions[:, np.newaxis] for own in self._results.blocks(one, cached=True))
        return itertools.chain.from_iterable(episodes_of(block.load()) for _, block in found)

    def _blocks(self) -> Iterator[tuple[Array, Block]]:
        return self._results.blocks(self._positions if self._is_in_order else np.unique(self._positions))

    def _among(self, positions: Iterable[Array]) -> "Episodes":
        return self[np.isin(self._positions, np.concatenate([np.zeros(0, np.int64), *positions]))]

    def apply(self, **step: Any) -> "Episodes":
        """The episodes after one step of a recipe, which is given as keywords. Nothing is done until they are used.

            episodes.apply(resample=15, sum_fields="action").apply(map=my_function)

        Where a flag takes an expression, or names a function, a function will do. Positions and `len` are those after
        the step, so their first use may run a pass that reads what decides them.
        """
        if not self._is_in_order:
            raise UsageError("These episodes repeat, or are not in their sources' order. Apply steps first, then pick.")
        operations = operations_of_keywords(step)
        return Episodes(Results(_checking.extended(self._plan, operations)), None, self._picking)

    def where(self, condition: str | Callable[[Episode], Any]) -> "Episodes":
        """The episodes for which an expression or a function is true. It decodes only what the condition looks at.

        good = episodes.where("total_reward > 100")
        """
        operation: Operation = FilterEpisodes(condition)
        if (scoring := scoring_for(operation)) and self._is_in_order:
            return self.apply(where=condition)
        operation = _checking.extended(self._results.plan, [operation]).operations[-1]
        judged = [scoring.replacement(scoring.look(block) for _, block in self._blocks())] if scoring else []
        loop = Loop([*judged, operation], tally := Tally())
        # A piece shares its origin with others, so its position stands in for that.
        numbered = (block.replace(origin=positions) for positions, block in self._blocks())
        kept = self._among(result.fact("origin") for block in numbered for result in loop.run(block))
        _checking.after_pass(tally, None, loop.operations)
        by_split = self._picking.by_split or _splits.are_named_in(operation.uses.expressions)
        return Episodes(self._results, kept._picks, self._picking._replace(by_split=by_split))  # noqa: SLF001

    @functools.cached_property
    def _by_id(self) -> dict[str, list[int]]:
        return self._positions_by(lambda block: block.ids)

    @functools.cached_property
    def _by_key(self) -> dict[str, list[int]]:
        return self._positions_by(_episode_keys.keys_of)

    def _positions_by(self, names_of: Callable[[Block], list[str]]) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for positions, block in self._blocks():
            for name, position in zip(names_of(block), positions.tolist()):
                found.setdefault(name, []).append(position)
        return found

    def by_id(self, id: str) -> Episode:
        """The episode with this id, this end of an id, such as `pick/0` for `day2/pick/0`, or this key.

        The first call lists all ids, and decodes no steps. The first with a key decodes them, unless they store keys.

            episodes.by_id(episodes[3].id) == episodes[3]
        """
        is_key = id not in self._by_id and bool(_episode_keys.PATTERN.fullmatch(id))
        ends = (position for name, own in self._by_id.items() if name.endswith(f"/{id}") for position in own)
        positions = self._by_key.get(id.lower(), []) if is_key else self._by_id.get(id) or sorted(ends)
        if not positions and is_key:
            raise _NoSuchIdError(f"No episode has the key {id!r}. It was deleted, or its numbers have changed.")
        if not positions:
            raise _NoSuchIdError(f"No episode has the id {id!r}. {_suggestion(id, list(self._by_id)[:10_000])}")
        if len(positions) > 1 and id in self._by_id:
            indices = self._results.origins[positions].tolist()
            raise UsageError(f"The episodes {indices} of different sources have the id {id!r}. Open one source.")
        if len(matched := set(positions)) > 1:
            names = [name for name, own in self._by_id.items() if not matched.isdisjoint(own)]
            examples = ", ".join(names[:_LISTED_IDS])
            raise UsageError(f"{id!r} matches {len(matched):,} episodes, such as {examples}. Give the whole id of one.")
        return view(self._block_at(positions[0]), 0)

    def table(self) -> Any:
        """A pyarrow table with a row for each episode: its facts and its metadata.

        episodes.table().to_pandas().groupby("ending").total_reward.mean()
        """
        from beam_envlog._formats.parquet._tables import episode_table

        parts = [_episode_keys.settled(block).facts | {"origin": positions} for positions, block in self._blocks()]
        facts = {
            name: np.concatenate([np.zeros(0, dtype), *(part[name] for part in parts)])
            for name, dtype in _facts.DTYPES.items()
        }
        order = facts["origin"].searchsorted(self._positions[np.isin(self._positions, facts["origin"])])
        meaning = self._results.plan.episodes.meaning
        return episode_table(Block({name: values[order] for name, values in facts.items()}, {}, meaning))

    def samples(
        self,
        fields: Mapping[str, int | Iterable[int]] | Iterable[str],
        *,
        size: tuple[int, int] | None = None,
        cache_bytes: int | None = None,
        scratch_bytes: int | None = None,
        uneven: str | Iterable[str] = (),
        relative: _normalizing.Relative = False,
        normalize: str | Normalizer | None = None,
        per_source: bool = False,
    ) -> Samples:
        """A dataset for training, with one sample for each row that has a real action.

            samples = episodes.samples({"observation": [-1, 0], "action": range(50)})

        A sample is a flat dict by each field's full name, with `episode_index` and `step_index`. Of several splits it
        takes `train`, unless `open_episodes` or `where` has named the splits.

        Steps from `apply` or a recipe run once, here, without the pictures. One that needs their pixels is refused.

        Args:
            fields: Fields or groups, each with its offsets from the sample's row. A list of offsets gives a leading
                axis and a boolean `<name>_is_pad`, which is true where the nearest row stands in for one past either
                end. One number gives no axis. "task" is the task, wherever the source keeps it. "source" and
                "metadata/..." are those of the sample's episode.
            size: Resizes cameras and depth maps to this height and width, as `resize_images` does.
            cache_bytes: How much is kept in memory. By default 96 MiB with pictures, and otherwise 1 GiB.
            scratch_bytes: How much of the decoded frames is kept in a file in TMPDIR, which workers share. 0 keeps
                none. By default half of the free memory or of the free disk, whichever is less.
            uneven: Fields or groups that a source may lack, or have in another shape. A missing value is None, and a
                batch of unlike values is an array of objects.
            relative: Makes each chunk of actions relative to the state in the sample's own row. True is for the
                `absolute` groups but grippers. Or give dimensions, such as "0:6,7:13". Rotations are composed.
            normalize: "standard" or "quantile" scales the state, the action and other observed vectors by the
                statistics of these samples, after `relative`. A `Normalizer` does what it did for other samples.
            per_source: Gives each source its own scale and relative dimensions, and each sample its `source`.
        """
        wish = _normalizing.Wish.of(relative, normalize, per_source, self._results.plan.operations)
        return self._samples(fields, size, cache_bytes, scratch_bytes, _tree.as_names(uneven), wish)

    def _samples(
        self,
        fields: _fields.Request,
        size: Any,
        cache_bytes: int | None,
        scratch_bytes: int | None,
        uneven: tuple[str, ...],
        wish: _normalizing.Wish | None,
    ) -> Samples:
        resize, asked = None if size is None else _resizing(size), _fields.offsets_by_name(fields)
        if cache_bytes is not None and cache_bytes < 0:
            raise UsageError(f"cache_bytes must be 0 or more, not {cache_bytes}.")
        if scratch_bytes is not None and not 0 <= scratch_bytes < math.inf:
            raise UsageError(f"scratch_bytes must be a number of bytes from 0 up, not {scratch_bytes}.")
        plan = self._results.plan if self._picks is None else self._plan
        if plan.options.alignment == "logged" or any(
            own.segment.legend.rows == "logged" for own in plan.episodes.spans
        ):
            raise UsageError("A logged row holds the action that led to it. For samples, leave `alignment=` out.")
        if are_apart := bool(wish and wish.per_source):
            asked.setdefault(_fields.SOURCE, np.array(0))
        request = _fields.Wanted(asked, cache_bytes, uneven, resize is not None, are_apart)
        if _stepping.changes_episodes(self._results.plan):
            plan, indices, found, results = prepared(self._stepped(list(asked)), request)
        else:
            roles = tuple(own for own in self._results.plan.operations if isinstance(own, SetRoles))
            chosen, found = self._as_stored()._for_training()._resolved(request, roles)  # noqa: SLF001
            plan, indices, results = dataclasses.replace(chosen._plan, operations=roles), chosen._indices, None  # noqa: SLF001
        return Samples(plan, indices, found, resize, scratch_bytes, results, wish)

    def _stepped(self, asked: list[str] | None) -> _stepping.Stepping:
        return _stepping.Stepping(self._results, None if self._picks is None else self._positions, self._picking, asked)

    def _resolved(self, request: _fields.Wanted, roles: Sequence[SetRoles]) -> tuple["Episodes", _fields.Fields]:
        """For stored episodes. It also gives those of them that are not left out for damage."""
        if not len(self):
            raise UsageError(_fields.NO_EPISODES)
        chosen, plan = self, self._plan
        found = _fields.resolve(request, plan.episodes, plan.options, roles)
        if any(field.offsets.any() for field in found.each):
            _choosing.require_one_rate(plan.episodes.rates())
        if plan.options.skip_damaged:
            checked = dataclasses.replace(found.options, unused=(), located=())
            chosen = self._of_sources(
                block.fact("index") for block in blocks_with_warnings(plan.episodes.read(checked))
            )
            found = found._replace(options=dataclasses.replace(found.options, skip_damaged=False))
        names = [field.name for field in found.each]
        _choosing.refuse_unlike_vectors(plan.legends(), plan.common_legend, names, request.are_apart)
        return chosen, found

    @property
    def _indices(self) -> Array:
        return np.asarray(self._results.origins[self._positions])

    def _of_sources(self, indices: Iterable[Array]) -> "Episodes":
        return self[np.isin(self._indices, np.concatenate([np.zeros(0, np.int64), *indices]))]

    def _as_stored(self) -> "Episodes":
        """The same episodes under a plan without operations, where those only pick episodes and say roles."""
        plan = self._results.plan
        if not plan.operations:
            return self
        stored = Results(dataclasses.replace(plan, operations=()))
        by_split = self._picking.by_split or any(map(_choosing.names_splits, plan.operations))
        return Episodes(stored, stored.origins.searchsorted(self._indices), self._picking._replace(by_split=by_split))

    def _for_training(self) -> "Episodes":
        """Without the splits that are held out, unless they were named."""
        spans = self._plan.episodes.spans
        picked = {(span.segment.source_name, span.segment.split) for span in spans}
        if (wanted := _choosing.trained_splits(picked, self._results.plan, self._picking)) is None:
            return self
        own = (span.indices for span in spans if (span.segment.split or _facts.DEFAULT_SPLIT) in wanted)
        return self._of_sources(np.arange(indices.start, indices.stop) for indices in own)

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
        weights: Weights | None = None,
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
            weights: Each source's share of the sequences, by the path that was passed or by the end of its own.
                Sources that run out start again, until the last has been given `epochs` times.
        """
        held, is_stated = _sequences.BUFFER_BYTES if buffer_bytes is None else buffer_bytes, buffer_bytes is not None
        settings = _sequences.Settings(
            batch_size, sequence_length, seed, epochs, stride, held, threads, share, mask, pad, is_stated
        )
        if _stepping.changes_episodes(self._results.plan):
            return _batches_of_results(self._stepped(None), settings, weights)
        return self._as_stored()._for_training()._batches(settings, weights)  # noqa: SLF001

    def _batches(self, settings: _sequences.Settings, weights: Weights | None) -> Iterator[dict[Any, Any]]:
        _choosing.refuse_unlike_vectors(self._plan.legends(), self._plan.common_legend, self._plan.options.fields)
        sources = [(self._plan.episodes, 1.0)] if weights is None else _weights.by_source(self._plan, weights)
        if settings.sequence_length > 1:
            _choosing.require_one_rate(_choosing.stored_rates(episodes for episodes, _ in sources))
        settings = dataclasses.replace(settings, repeats=self._repeats())
        return _sequences.sample(sources, self._plan.options, settings)


def _batches_of_results(
    stepping: _stepping.Stepping, settings: _sequences.Settings, weights: Weights | None
) -> Iterator[dict[Any, Any]]:
    """A first pass lists the results. The operations are then applied to the real episodes, as those are decoded."""
    listing = stepping.listing()
    positions, counts = np.unique(stepping.chosen(listing), return_counts=True)
    listing.refuse_unlike_vectors(positions, None)
    origins, plan = listing.facts["origin"][positions], stepping.plan
    results = Results.known(
        dataclasses.replace(plan, operations=(*plan.operations, Reorder(listing.target, ()))), listing.facts["origin"]
    )
    plan = dataclasses.replace(plan, episodes=plan.episodes.only(origins))
    sources = [(plan.episodes, 1.0)] if weights is None else _weights.by_source(plan, weights)
    if settings.sequence_length > 1:
        listing.require_one_rate(positions[np.isin(origins, np.concatenate([own.indices() for own, _ in sources]))])
    chosen = _sequences.Chosen(results, positions, origins, listing.facts["num_steps"][positions])
    repeats = dict(zip(positions[counts > 1].tolist(), counts[counts > 1].tolist()))
    return _sequences.sample(sources, plan.options, dataclasses.replace(settings, repeats=repeats, chosen=chosen))


def _resizing(size: Any) -> ResizeImages:
    if np.shape(size) != (2,) or not all(isinstance(side, int | np.integer) for side in size):
        raise UsageError(f"size is (height, width), not {size!r}.")
    return ResizeImages(int(size[0]), int(size[1]))


@with_reading_options
def open_episodes(
    sources: Sources | None = None,
    *,
    recipe: PathLike | None = None,
    run_code: bool = False,
    fields: Iterable[str] | None = None,
    alignment: str = "rlds",
    split: str | Iterable[str] | None = None,
    final_step: str = "auto",
    skip_damaged: bool = False,
    reader: ReaderArgument | None = None,
    **options: Any,
) -> Episodes:
    """Opens logs or datasets, or a recipe, as one sequence of episodes.

        episodes = open_episodes("examples/cartpole", fields=["observation", "action"])

    Args:
        sources: A log, a dataset, a folder with such at any depth, a glob, or a list of these.
        recipe: A recipe file or a manifest, whose steps are applied. The other arguments replace what it says.
        run_code: Let a recipe that may have come with a dataset run the functions that it names.
        fields: Names such as "observation/rgb" or "action". Other fields are not decoded.
        alignment: "rlds", or "logged" for rows as EnvLogger stored them.
        split: Only this split of a dataset, or these.
        final_step: "filler" or "action", for RLDS datasets that do not say what their final rows hold.
        skip_damaged: Iterating, selecting, sampling and writing leave out the episodes that damage touches, and say
            so. Those still count in `len`, and indexing one raises. `.where("True")` gives only the whole ones.
        reader: For a format of your own, a function or "module:function". It gets each path that the sources name or
            match, and gives its `Episode`, or None.
    """
    options |= {"fields": fields, "alignment": alignment, "split": split, "final_step": final_step}
    asked = Recipe.of_keywords(sources, skip_damaged=skip_damaged, reader=reader, **options)
    if recipe is not None:
        from beam_envlog._recipe import _loading

        asked = _loading.load(recipe, run_code).overridden_by(asked)
    elif sources is None:
        raise UsageError("No source was given. Name a log, a dataset, a folder with such or a glob, or give a recipe.")
    return Episodes(Results(asked.open()))
