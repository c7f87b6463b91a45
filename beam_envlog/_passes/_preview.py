"""Tries operations on a few episodes from all over the data."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

import numpy as np

from beam_envlog._formats._abilities import declared_cameras, largest_episode_bytes
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _images, _roles, _rows, _tree
from beam_envlog._model._block import Block, all_groups
from beam_envlog._model._facts import WHOLE
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._passes._loop import uncounted
from beam_envlog._passes._pass import refuse_cuts
from beam_envlog._passes._unused import without_unused
from beam_envlog.errors import DamageError, UsageError
from beam_envlog.operations._editing._mapping import MapEpisodes, before_users_code
from beam_envlog.operations._operation import ANY_IMAGE, Filter, Operation, drops_rows, needs_a_pass

SCAN_BYTES = 512 << 20
SEARCH_BYTES = 256 << 20
_TRIAL_BLOCKS = 8  # An episode that passes the filters is looked for in this many.
_TRIED_SOURCES = 32  # Of more sources than this, the rest are tried only if their legend or operations are new.
_TRIED_ROWS = 4
_MOST_EPISODES = 20_000
_PLACES = 16


def spread_sample(episodes: EpisodeRange, budget: int) -> list[EpisodeRange]:
    """All episodes if they fit the budget in bytes, else runs of them from the first to the last."""
    if episodes.decoded_bytes <= budget:
        return [episodes]
    count = max(1, episodes.count * budget // episodes.decoded_bytes)
    parts = episodes.split(min(count, _PLACES))
    length = max(1, count // len(parts))
    last = parts[-1].part(max(parts[-1].start, parts[-1].stop - length), parts[-1].stop)
    return [*(part.part(part.start, min(part.stop, part.start + length)) for part in parts[:-1]), last]


def safe_piece_steps(episodes: EpisodeRange) -> int | None:
    """A `max_episode_steps` under which a look at the data stays small, or None if no episode is huge."""
    segments = (span.segment for span in episodes.spans)
    sizes = [s.decoded_bytes // (s.num_steps or 1) for s in segments if largest_episode_bytes(s) > SCAN_BYTES]
    return max(1, SCAN_BYTES // 4 // max(*sizes, 1)) if sizes else None


def sample_blocks(episodes: EpisodeRange, options: ReadOptions, budget: int) -> tuple[Iterator[Block], bool]:
    """Some episodes from all over, and whether they are all. The very first comes alone, as it is often enough."""
    ranges = spread_sample(episodes, min(budget, episodes.decoded_bytes * _MOST_EPISODES // max(episodes.count, 1)))
    piece_steps = options.max_episode_steps or safe_piece_steps(episodes)
    is_cut_here = piece_steps != options.max_episode_steps
    options = replace(options, max_episode_steps=piece_steps, checks_pictures=False)
    first = ranges[0]
    parts = [first.part(first.start, first.start + 1), first.part(first.start + 1, first.stop), *ranges[1:]]
    items = (item for part in parts for item in part.read(options))
    # A piece that is cut only for this look stands for a whole episode.
    blocks = (item.replace(first_step=WHOLE) if is_cut_here else item for item in items if isinstance(item, Block))
    return blocks, sum(part.count for part in ranges) >= episodes.count


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The job itself will give these warnings, and meet any damage."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(DamageError):
        yield


def try_operations(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> None:
    """Raises for what fails on the first episode. It stops before the user's own code."""
    own = before_users_code(operations)
    if any(operation.only for operation in own):
        last = len(own)
    else:
        last = max((n + 1 for n, operation in enumerate(own) if _may_suit_only_some(operation)), default=0)
        if own:
            first_result(episodes, options, own)
    parts = [part for _, part in tried_sources(episodes)] if last else []
    for part in parts if len(parts) > 1 or any(operation.only for operation in own) else ():
        first_result(part, options, own[:last])


def _may_suit_only_some(operation: Operation) -> bool:
    """Rates, times and what a format can hold differ from source to source."""
    return drops_rows(operation) or (operation.is_implied and operation.ignores_pictures)


def examples(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> list[Block]:
    """What the operations make of the first episode that they keep. Filters are passed over."""
    editing = [operation for operation in operations if not isinstance(operation, Filter)]
    with quietly():
        for block in itertools.islice(sample_blocks(episodes, options, SEARCH_BYTES)[0], _TRIAL_BLOCKS):
            for slot in range(min(len(block), _TRIAL_BLOCKS)):
                if results := uncounted(editing, [block.take([slot])], episodes.listing_of(block)):
                    return all_groups(results)
    return []


def vector_names(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> set[str]:
    """The fields on which it depends what the state and the action are, before and after each operation.

    It tries an episode of each source, and leaves cameras unread unless something is computed from them.
    """
    editing = [own for own in operations if not isinstance(own, Filter) and ANY_IMAGE not in own.uses.names]
    computed_from = [name for own in editing if own.uses.expressions for name in own.uses.names]
    may_need_all = any(own.uses.anything for own in editing)
    found = set(_roles.USUAL_FIELDS.values())

    def note(blocks: list[Block]) -> list[Block]:
        for run in (run for block in blocks for run in block.runs()):
            found.update(_roles.fields(_roles.of(run), _roles.STATE, _roles.ACTION))
            for path, name in _tree.column_names(run.columns).items():
                value = _images.first_value(_tree.get(run.columns, path))
                found.update([name] if isinstance(value, np.ndarray | np.generic) and value.ndim < 2 else [])
        return blocks

    for _, part in tried_sources(episodes):
        segment = part.spans[0].segment
        cameras = () if may_need_all else map(_tree.name_of, declared_cameras(segment))
        unused = (*options.unused, *(name for name in cameras if not _tree.overlaps(name, computed_from)))
        blocks = note(examples(part, replace(options, unused=unused), ()))
        for operation in editing:
            with quietly(), contextlib.suppress(UsageError):  # It may miss a camera. The job meets any other fault.
                blocks = note(uncounted([operation], blocks, segment.listed_as)) or blocks
    return found


def first_result(episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]) -> list[Block]:
    """What the operations make of the first episode that passes the filters, without a writer's costly work."""
    filters = list(itertools.takewhile(lambda operation: isinstance(operation, Filter), operations))
    others = [
        operation for operation in operations[len(filters) :] if not (operation.is_implied and operation.is_costly)
    ]
    options = without_unused(
        options, operations, episodes.spans[0].segment.listed_as if episodes.spans else frozenset()
    )
    with quietly():
        for block in itertools.islice(sample_blocks(episodes, options, SEARCH_BYTES)[0], _TRIAL_BLOCKS):
            refuse_cuts(
                block,
                options,
                (operation for operation in operations if operation.applies_to(episodes.listing_of(block))),
            )
            if kept := uncounted(filters, [block], listed_as := episodes.listing_of(block)):
                return _tried(
                    [operation for operation in others if operation.applies_to(listed_as)], kept[0].take([0]), listed_as
                )
    return []


def _tried(operations: Sequence[Operation], episode: Block, listed_as: Set[str]) -> list[Block]:
    """The last steps that only change pictures get a few rows, as those show the same types."""
    last = itertools.takewhile(
        lambda operation: operation.is_costly or operation.is_implied or operation.ignores_pictures, operations[::-1]
    )
    costly = list(last)[::-1]
    blocks = uncounted(operations[: len(operations) - len(costly)], [episode], listed_as)
    if any(operation.is_costly for operation in costly) and not any(operation.spans_rows for operation in costly):
        blocks = list(map(_first_rows, blocks))
    return uncounted(costly, blocks, listed_as)


def _first_rows(block: Block) -> Block:
    return _rows.whole_slice(block.take([0]), 0, min(_TRIED_ROWS, int(block.lengths[0])))


def with_first_rows_first(blocks: Iterator[Block]) -> Iterator[Block]:
    for block in itertools.islice(blocks, 1):
        yield from (_first_rows(block), block)
    yield from blocks


def schemas_by_source(
    episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]
) -> list[tuple[str, Schema]]:
    """From one episode of each source, or of some of very many. It gives none where the result cannot be foreseen."""
    if any(isinstance(operation, MapEpisodes) or needs_a_pass(operation) for operation in operations):
        return []
    results = ((source, first_result(part, options, operations)) for source, part in tried_sources(episodes))
    return [(source, group.schema) for source, blocks in results for group in all_groups(blocks)]


def tried_sources(episodes: EpisodeRange) -> Iterator[tuple[str, EpisodeRange]]:
    """Every source with its name, or some of very many. Parts of one that have operations of their own come apart."""
    parts, kinds = episodes.by_listing(), set[tuple[Legend, frozenset[str]]]()
    for number, part in enumerate(parts):
        first = part.spans[0].segment
        if (first.legend, first.listed_as) not in kinds or number % -(-len(parts) // _TRIED_SOURCES) == 0:
            kinds.add((first.legend, first.listed_as))
            yield first.source_name, part
