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
        # What one source says of its groups need not hold for another that has the field, and says nothing.
        for said, silent in ((self, other), (other, self)):
            if unsaid := said.legend.groups.keys() - silent.legend.groups.keys():
                legend = legend.with_groups({name: None for name, _ in silent.leaves() if name in unsaid})
        return Schema(_types.union(self.steps, other.steps), _types.union(self.metadata, other.metadata), legend)

    def leaves(self) -> Iterator[tuple[str, Leaf]]:
        """Every field of the steps and of the metadata, by name."""
        for prefix, type_ in (((), self.steps), ((METADATA,), self.metadata)):
            yield from ((_tree.name_of(path), leaf) for path, leaf in _types.leaf_types(type_, prefix))

    def without_idle_notes(self) -> "Schema":
        """A vector whose width differs between the sources has no names or groups either."""
        leaves = dict(self.leaves())
        legend = self.legend.with_notes_moved(lambda name: name if name in leaves else None)
        varying = [name for name in legend.vectors if None in leaves[name].shape[-1:]]
        return self._replace(
            legend=legend.with_dimension_names(dict.fromkeys(varying, ())).with_groups(dict.fromkeys(varying, ()))
        )


def union_of(schemas: Iterable[Schema]) -> Schema:
    return functools.reduce(lambda known, other: known if other == known else known.union(other), schemas)
