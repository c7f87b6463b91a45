"""What follows where sources name the dimensions of a field in different ways."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend, agreed_names, is_reordering
from beam_envlog._passes._tally import Tally
from beam_envlog.errors import UsageError

Names = tuple[str, ...]
Named = tuple[str, Names, str]  # This is a field, the names of its dimensions, and a source in which it has them.
_LISTED_NAMES, _LISTED_SOURCES = 16, 3


def of_legends(legends: Iterable[tuple[str, Legend]]) -> list[Named]:
    return [(*entry, source) for source, legend in legends for entry in legend.dimension_names.items()]


def of_tally(tally: Tally) -> list[Named]:
    return [(field, names, min(sources)) for (field, names), sources in tally.dimensions.items()]


def note(tally: Tally, block: Block) -> None:
    for entry in block.legend.dimension_names.items():
        if entry not in tally.dimensions and any(_tree.find(tree, entry[0]) for tree in block.trees):
            tally.dimensions[entry] = {block.values("source")[0]}


def contradiction(seen: Iterable[Named]) -> tuple[Named, Named] | None:
    for _, entries in itertools.groupby(sorted(seen), lambda entry: entry[0]):
        own = list({entry[1]: entry for entry in entries}.values())
        if functools.reduce(agreed_names, (names for _, names, _ in own)) is None:  # type: ignore[arg-type]
            pairs = (pair for pair in itertools.combinations(own, 2) if agreed_names(pair[0][1], pair[1][1]) is None)
            return next(pairs, (own[0], own[-1]))
    return None


def refuse(seen: Iterable[Named]) -> None:
    if found := contradiction(seen):
        (field, names, source), (_, others, other_source) = found
        raise UsageError(
            f"{field} has {_listed(names)} in {source or 'some episodes'}, and {_listed(others)} in "
            f"{other_source or 'others'}, so its numbers cannot be joined. If each position means the same in both, "
            f"say so with `SetNames({field!r}, {','.join(names) if len(names) == len(others) else ''!r})`. Otherwise "
            "give each source steps of its own, in a recipe."
        )


def reorderings(seen: Iterable[Named], target: Legend) -> Iterator[str]:
    """One remark for all fields and sources that are brought into one order."""
    by_order: dict[Names, list[Named]] = {}
    for entry in sorted(seen):
        wanted = target.dimension_names.get(entry[0])
        if wanted and wanted != entry[1] and is_reordering(entry[1], wanted):
            by_order.setdefault(wanted, []).append(entry)
    for wanted, entries in by_order.items():
        fields, _, sources = (list(dict.fromkeys(own)) for own in zip(*entries))
        yield f"The dimensions of {' and '.join(fields)} in {_some(sources)} are reordered to {_listed(wanted)}."


def _some(sources: Sequence[str]) -> str:
    more = len(sources) - _LISTED_SOURCES
    return ", ".join(source or "some episodes" for source in sources[:_LISTED_SOURCES]) + f" and {more:,} more" * (
        more > 0
    )


def _listed(names: Names) -> str:
    return f"[{', '.join(names[:_LISTED_NAMES])}{', ...' * (len(names) > _LISTED_NAMES)}]"
