"""Matches the rows of a list to episodes, and says afterwards which rows matched none, or too many."""

import functools
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any, ClassVar

from beam_envlog._model._block import Block
from beam_envlog.operations._id_files import Entry, is_heading
from beam_envlog.operations._step import Step

_LISTED_IDS = 3


@dataclass(frozen=True)
class ByListedIds(Step):
    """An id stands for that episode, or for all of its pieces."""

    what_is_listed: ClassVar[str] = "listed ids"

    def listed(self) -> Iterable[Entry]:
        raise NotImplementedError

    @functools.cached_property
    def _by_id(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in self.listed():
            found.setdefault(entry.id, []).append(entry)
        return found

    def candidates(self, block: Block) -> Iterator[tuple[int, Entry, str, bool]]:
        """Each episode's slot with an entry that has its id, its source, and whether the rest of the entry matches."""
        for slot, (full, whole) in enumerate(zip(block.ids, block.values("id"))):
            if full in self._by_id or whole in self._by_id:
                source, steps = block.values("source")[slot], block.values("num_steps")[slot]
                for name in dict.fromkeys([whole, full]):
                    for entry in self._by_id.get(name, ()):
                        yield slot, entry, source, entry.matches(source, steps if name == full else None)

    def observe(self, block: Block) -> set[tuple[Entry, str, bool]]:
        return {(entry, source, matches) for _, entry, source, matches in self.candidates(block)}

    def warnings_about(self, observed: Set[Any]) -> Iterator[str]:
        sources: dict[Entry, set[str]] = {}
        for entry, source, _ in (own for own in observed if own[2]):
            sources.setdefault(entry, set()).add(source)
        listed = {
            entry
            for own in self._by_id.values()
            for entry in own
            if entry != Entry(entry.id) or not is_heading(entry.id)
        }
        if unknown := sorted(listed - sources.keys(), key=repr):
            examples = ", ".join(repr(entry.id) for entry in unknown[:_LISTED_IDS])
            namesakes = len({entry for entry, *_ in observed} & set(unknown))
            why = f" Of these, {namesakes:,} differ only in source or num_steps, as after renumbering." * bool(
                namesakes
            )
            counts = f"{len(listed):,} {self.what_is_listed}, {len(unknown):,}"
            yield f"Of the {counts} match no episode, such as {examples}.{why}"
        if shared := sorted((entry.id, sorted(own)) for entry, own in sources.items() if len(own) > 1):
            yield (
                f"Of the {self.what_is_listed}, {len(shared):,} match in several sources, such as {shared[0][0]!r} in "
                f"{' and '.join(shared[0][1])}. To mean one of them, give the list a column source."
            )
