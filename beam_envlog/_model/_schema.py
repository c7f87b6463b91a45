"""The types and the legend of a block, a part or a whole dataset."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from beam_envlog._model import _tree, _types
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._types import Leaf, Type


class Schema(NamedTuple):
    steps: Type
    metadata: Type
    legend: Legend

    def union(self, other: "Schema") -> "Schema":
        legend = self.legend.union(other.legend)
        # A field that one side names, and the other has without names, is joined by position and loses them.
        if one_sided := self.legend.dimension_names.keys() ^ other.legend.dimension_names.keys():
            shared = one_sided & dict(self.leaves()).keys() & dict(other.leaves()).keys()
            legend = legend.with_notes({name: legend.note(name)._replace(dimensions=None) for name in shared})
        return Schema(_types.union(self.steps, other.steps), _types.union(self.metadata, other.metadata), legend)

    def leaves(self) -> Iterator[tuple[str, Leaf]]:
        """Every field of the steps and of the metadata, by name."""
        for prefix, type_ in (((), self.steps), ((METADATA,), self.metadata)):
            yield from ((_tree.name_of(path), leaf) for path, leaf in _types.leaf_types(type_, prefix))

    def without_idle_notes(self) -> "Schema":
        names = {name for name, _ in self.leaves()}
        return self._replace(legend=self.legend.with_notes_moved(lambda name: name if name in names else None))


def union_of(schemas: Iterable[Schema]) -> Schema:
    return functools.reduce(lambda known, other: known if other == known else known.union(other), schemas)
