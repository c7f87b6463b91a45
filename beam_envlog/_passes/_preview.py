"""Tries a recipe on a few episodes first, so that a wrong name fails the call and not an hour's work."""

import contextlib
import difflib
import itertools
import warnings
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _images, _rows, _tree
from beam_envlog._model._block import Block, all_groups
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._schema import Schema
from beam_envlog._passes._loop import blaming, uncounted
from beam_envlog._passes._unused import without_unused
from beam_envlog.errors import DamageError, DataWarning, UsageError, _suggestion
from beam_envlog.operations._step import ANY_IMAGE, Step

SCAN_BYTES = 512 << 20
_SEARCH_BYTES = 256 << 20
_TRIAL_BLOCKS = 8  # An episode that passes the filters is looked for in this many.
_TRIED_SOURCES = 32  # Of more sources than this, the rest are tried only if their legend or steps are new.
_TRIED_ROWS = 4
_MOST_EPISODES = 20_000
_PLACES = 16
_USUAL_FIELDS = ("observation", "action", "reward", "discount", "custom_data", "is_first", "is_last", "is_terminal")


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
    sizes = [s.decoded_bytes // (s.num_steps or 1) for s in segments if s.largest_episode_bytes > SCAN_BYTES]
    return max(1, SCAN_BYTES // 4 // max(*sizes, 1)) if sizes else None


def sample_blocks(episodes: EpisodeRange, options: ReadOptions, budget: int) -> tuple[Iterator[Block], bool]:
    """Some episodes from all over, and whether they are all. The very first comes alone, as it is often enough."""
    ranges = spread_sample(episodes, min(budget, episodes.decoded_bytes * _MOST_EPISODES // max(episodes.count, 1)))
    piece_steps = options.max_episode_steps or safe_piece_steps(episodes)
    options = replace(options, max_episode_steps=piece_steps, checks_pictures=False)
    first = ranges[0]
    parts = [first.part(first.start, first.start + 1), first.part(first.start + 1, first.stop), *ranges[1:]]
    items = (item for part in parts for item in part.read(options))
    return (item for item in items if isinstance(item, Block)), sum(part.count for part in ranges) >= episodes.count


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The job itself will give these warnings, and meet any damage."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(DamageError):
        yield


@dataclass(frozen=True)
class _Reading(Step):
    fields: tuple[str, ...]

    @property
    def description(self) -> str:
        return f"`fields={','.join(self.fields)!r}`"

    @property
    def names(self) -> tuple[str, ...]:
        return self.fields


def check_recipe(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> None:
    """Raises for a name that no episode has, and for what fails on the first. It stops before the user's own code."""
    check_fields(episodes, options, strict=True)
    check_steps(episodes, options, steps)


def check_steps(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> None:
    own = list(itertools.takewhile(lambda step: not step.runs_user_code, steps))
    positions: dict[str | None, list[int]] = {}
    for position, step in enumerate(own):
        positions.setdefault(step.only, []).append(position)
    for checked in positions.values():
        if (part := episodes.listed_under(own[checked[0]].only)).count or part is episodes:
            _check_names(part, options, own, checked, strict=True)
    if positions.keys() - {None}:
        for _, part in tried_sources(episodes):
            _first_result(part, options, own)
        return
    if own:
        _first_result(episodes, options, own)
    if last := max((n + 1 for n, step in enumerate(own) if step.is_tried_on_each_source), default=0):
        for _, part in tried_sources(episodes):
            _first_result(part, options, own[:last])


def examples(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> list[Block]:
    """What the steps make of the first episode that they keep. Filters are passed over."""
    editing = [step for step in steps if not step.only_filters]
    with quietly():
        for block in itertools.islice(sample_blocks(episodes, options, _SEARCH_BYTES)[0], _TRIAL_BLOCKS):
            for slot in range(min(len(block), _TRIAL_BLOCKS)):
                if results := uncounted(editing, [block.take([slot])], episodes.listing_of(block)):
                    return all_groups(results)
    return []


def _first_result(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> list[Block]:
    """What the steps make of the first episode that passes the filters, without a writer's costly work."""
    filters = list(itertools.takewhile(lambda step: step.only_filters, steps))
    others = [step for step in steps[len(filters) :] if not (step.is_implied and step.is_costly)]
    options = without_unused(options, steps, episodes.spans[0].segment.listed_as if episodes.spans else frozenset())
    with quietly():
        for block in itertools.islice(sample_blocks(episodes, options, _SEARCH_BYTES)[0], _TRIAL_BLOCKS):
            if kept := uncounted(filters, [block], listed_as := episodes.listing_of(block)):
                return _tried([step for step in others if step.applies_to(listed_as)], kept[0].take([0]), listed_as)
    return []


def _tried(steps: Sequence[Step], episode: Block, listed_as: Set[str]) -> list[Block]:
    """The last steps that only change pictures get a few rows, as those show the same types."""
    last = itertools.takewhile(lambda step: step.is_costly or step.is_implied or step.ignores_pictures, steps[::-1])
    costly = list(last)[::-1]
    blocks = uncounted(steps[: len(steps) - len(costly)], [episode], listed_as)
    if any(step.is_costly for step in costly) and not any(step.spans_rows for step in costly):
        blocks = list(map(_first_rows, blocks))
    return uncounted(costly, blocks, listed_as)


def _first_rows(block: Block) -> Block:
    return _rows.whole_slice(block.take([0]), 0, min(_TRIED_ROWS, int(block.lengths[0])))


def _with_first_rows_first(blocks: Iterator[Block]) -> Iterator[Block]:
    for block in itertools.islice(blocks, 1):
        yield from (_first_rows(block), block)
    yield from blocks


def schemas_by_source(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> list[tuple[str, Schema]]:
    """From one episode of each source, or of some of very many. It gives none where the result cannot be foreseen."""
    if any(step.runs_user_code or step.awaits_side_data for step in steps):
        return []
    results = ((source, _first_result(part, options, steps)) for source, part in tried_sources(episodes))
    return [(source, group.schema) for source, blocks in results for group in all_groups(blocks)]


def tried_sources(episodes: EpisodeRange) -> Iterator[tuple[str, EpisodeRange]]:
    """Every source with its name, or some of very many. Parts of one that have steps of their own come apart."""
    parts, kinds = episodes.by_listing(), set[tuple[Legend, frozenset[str]]]()
    for number, part in enumerate(parts):
        first = part.spans[0].segment
        if (first.legend, first.listed_as) not in kinds or number % -(-len(parts) // _TRIED_SOURCES) == 0:
            kinds.add((first.legend, first.listed_as))
            yield first.source_name, part


def check_fields(episodes: EpisodeRange, options: ReadOptions, strict: bool = False) -> None:
    """Unless `strict`, only a name that looks misspelt is an error, as a program may meet data that lacks a field."""
    if options.fields and _search(episodes, options, [_Reading(options.fields)], [0], strict):
        _check_names(episodes, replace(options, fields=None), [_Reading(options.fields)], [0], strict)


def check_last_step(episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step]) -> None:
    """As `check_fields`, for the names of the last step."""
    if not any(step.runs_user_code for step in steps):
        _check_names(episodes, options, steps, [len(steps) - 1], strict=False)


def _check_names(
    episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step], checked: Sequence[int], strict: bool
) -> None:
    for step, name, seen, complete in _search(episodes, options, steps, checked, strict):
        with blaming(step):
            _report(step, name, seen, complete, strict)


def _names_in(block: Block, step: Step, missing: set[str]) -> Iterator[str]:
    of_metadata = {name for name in missing if _tree.is_within(name, [METADATA])}
    if step.takes_metadata and of_metadata:
        yield METADATA
        for metadata in block.values("metadata"):
            yield from _tree.all_names(metadata, (METADATA,))
    if missing - of_metadata or not step.takes_metadata:
        if step.removed_fields:  # A field that its source declares and lacks can be dropped too.
            yield from (name for name, _ in block.legend.notes)
        for tree in block.trees:
            yield from _tree.all_names(tree)
            leaves = _tree.leaves(tree) if ANY_IMAGE in missing else ()
            if any(_images.looks_like_picture(_tree.name_of(p), _images.first_value(c)) for p, c in leaves):
                yield ANY_IMAGE


def _search(
    episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step], checked: Sequence[int], strict: bool
) -> list[tuple[Step, str, set[str], bool]]:
    """Reads until every name has been seen. Returns those that were not, each with the names that were."""
    missing = {n: {name for name in steps[n].names if strict or name not in _USUAL_FIELDS} for n in checked}
    seen: dict[int, set[str]] = {}
    sample, complete = sample_blocks(episodes, options, _SEARCH_BYTES)
    if any(step.is_costly for step in steps[: max((n for n in missing if missing[n]), default=0)]):
        sample = _with_first_rows_first(sample)
    with quietly():
        while (last := max((n for n in missing if missing[n]), default=None)) is not None and (
            first := next(sample, None)
        ):
            blocks = [first]
            for number, step in enumerate(steps[: last + 1]):
                for block in blocks if missing.get(number) else ():
                    seen.setdefault(number, set()).update(_names_in(block, step, missing[number]))
                    missing[number] -= seen[number]
                if number < last and not step.only_filters:
                    try:
                        blocks = uncounted([step], blocks, episodes.listing_of(first))
                    except UsageError:  # The job may never get this far with these episodes.
                        break
        return [(steps[n], name, seen[n], complete) for n in sorted(seen) for name in sorted(missing[n])]
    return []


def _report(step: Step, name: str, seen: set[str], complete: bool, strict: bool) -> None:
    is_metadata = name.startswith(f"{METADATA}/")
    siblings = {known for known in seen if known.startswith(f"{METADATA}/") == is_metadata} - {METADATA}
    group, _, key = name.rpartition("/")
    neighbours = [known.rpartition("/")[2] for known in siblings if known.rpartition("/")[0] == group]
    is_misspelt = bool(
        difflib.get_close_matches(key, neighbours, cutoff=0.8) or difflib.get_close_matches(name, siblings, cutoff=0.9)
    )
    has_dots = any(name.replace("/", ".") in text for text in step.expressions)
    spelt, *valid = (text.replace("/", ".") if has_dots else text for text in (name, *siblings))
    hint = "Name the fields with `image_fields=`." if name == ANY_IMAGE else _suggestion(spelt, valid)
    if complete and (strict or is_misspelt):
        raise UsageError(f"{step.title}: no episode has a value for {spelt}. {hint}")
    if is_misspelt and has_dots and group:
        rare = f"If it is only rare, write {group.replace('/', '.')}[{key!r}]."
        raise UsageError(f"{step.title}: no episode tried has {spelt}. {hint} {rare}")
    if is_misspelt and not step.expressions and not group:
        raise UsageError(f"{step.title}: no episode tried has {spelt}. {hint}")
    message = f"{step.title}: no episode tried has {spelt}. It may be rare, or misspelt. {hint}"
    warnings.warn(message, DataWarning, stacklevel=2)
