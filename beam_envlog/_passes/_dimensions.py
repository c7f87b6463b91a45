"""Words what happens where sources name the dimensions of a field in different ways."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from beam_envlog._model._legend import Legend, is_reordering

Names = tuple[str, ...]
_LISTED_NAMES = 16


def _listed(names: Names) -> str:
    return f"[{', '.join(names[:_LISTED_NAMES])}{', ...' * (len(names) > _LISTED_NAMES)}]" if names else "no names"


def reordering_warnings(legends: Mapping[str, Legend], target: Legend) -> Iterator[str]:
    """`legends` are those of the sources, by their paths. Each order of each field is named once."""
    said = set()
    for source, legend in legends.items():
        for field in legend.reorderings(target):
            if (entry := (field, legend.dimension_names[field])) not in said:
                said.add(entry)
                yield _reordered(field, entry[1], source, target.dimension_names[field])


def _reordered(field: str, names: Names, source: str, wanted: Names) -> str:
    return f"{field} has the dimensions {_listed(names)} in {source}. They are reordered to {_listed(wanted)}."


def joining_warnings(seen: Iterable[tuple[str, Names, str]], result: Legend | None = None) -> Iterator[str]:
    """`seen` has a field, the names that it had, and a source in which it had them."""
    for field, entries in itertools.groupby(sorted(seen), lambda entry: entry[0]):
        sources: dict[Names, str] = {}
        for _, names, source in entries:
            sources.setdefault(names, source or "some episodes")
        last = max(sources)
        if other := [names for names in sources if not is_reordering(names, last)]:
            yield (
                f"{field} has {_listed(last)} in {sources[last]}, and {_listed(other[0])} in {sources[other[0]]}. They "
                "are joined by position, without names. If the positions mean the same, name them with `SetNames`."
            )
        elif wanted := result and result.dimension_names.get(field):
            yield from (_reordered(field, names, sources[names], wanted) for names in sources if names != wanted)
