"""The one description of a lazy dataset. Flags, recipes, `Episodes` and the transforms all build it."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beam_envlog._formats._abilities import may_grow
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._reader import Source
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _tree
from beam_envlog._model._block import BLOCK_BYTES
from beam_envlog._model._legend import Legend
from beam_envlog._passes import _dimensions
from beam_envlog._system import _files
from beam_envlog.errors import DataWarning
from beam_envlog.operations._editing._describing import SetGroups, SetNames
from beam_envlog.operations._editing._mapping import MapEpisodes
from beam_envlog.operations._editing._reordering import Reorder
from beam_envlog.operations._operation import THE_ACTION, THE_STATE, Describe, Operation

_LARGEST_RANGE_BYTES = 1 << 30
_LARGEST_COSTLY_RANGE_BYTES = 64 << 20
_USUAL_RANGES = 20  # With this many, a kill loses little and workers finish together.
_MOST_SHARES = 250
_MOST_WARNINGS = 10
_HASHED_RANGES = 100  # With this many for each worker, the luckiest and the unluckiest differ by little.


@dataclass(frozen=True)
class Plan:
    """Sources as they stood when they were listed, which of their episodes to read, and the operations to apply."""

    episodes: EpisodeRange
    options: ReadOptions
    selection: dict[str, Any]  # These are the arguments that chose the episodes.
    sources: tuple[Source, ...]
    roots: tuple[str, ...]
    notes: tuple[str, ...]
    operations: tuple[Operation, ...] = ()
    num_ranges: int | None = None
    workers: int | None = None  # Not every runner says how many it has.
    is_hashed: bool = False  # The runner deals ranges to workers by a hash, and not evenly.

    @property
    def has_reader(self) -> bool:
        """Whether a function of the user's reads the sources."""
        return "reader" in self.selection

    def warn(self) -> None:
        for note in self.notes[:_MOST_WARNINGS]:
            warnings.warn(note, DataWarning, stacklevel=3)
        if (extra := len(self.notes) - _MOST_WARNINGS) > 0:
            warnings.warn(f"There are {extra:,} more warnings like these.", DataWarning, stacklevel=3)

    def then(self, *operations: Operation) -> "Plan":
        """A source's own operations, and what the first operations state, hold for its vectors as they are stored.

        So those are not reordered or converted as they are read.
        """
        every, meaning = (*self.operations, *operations), self.episodes.meaning
        first = list(itertools.takewhile(lambda own: isinstance(own, Describe), every))
        is_apart = any(operation.only for operation in every)
        named = list(meaning.dimension_names) if is_apart else [own.field for own in first if isinstance(own, SetNames)]
        said = {name for own in first if isinstance(own, SetGroups) for name in own.uses.names}
        is_by_role = is_apart or bool(said & {THE_STATE, THE_ACTION})
        grouped = [name for name in meaning.groups if is_by_role or _tree.is_within(name, said)]
        if named or grouped:
            meaning = meaning.with_dimension_names(dict.fromkeys(named, ())).with_groups(dict.fromkeys(grouped, ()))
            return dataclasses.replace(
                self, operations=every, episodes=dataclasses.replace(self.episodes, meaning=meaning)
            )
        return dataclasses.replace(self, operations=every)

    def read_in_order(self, names: Mapping[str, Sequence[str]]) -> "Plan":
        if not names:
            return self
        meaning = self.episodes.meaning.in_order(names)
        return dataclasses.replace(self, episodes=dataclasses.replace(self.episodes, meaning=meaning))

    @property
    def _reorder(self) -> Reorder | None:
        return next((operation for operation in self.operations if isinstance(operation, Reorder)), None)

    @property
    def common_legend(self) -> Legend:
        """It has the order of dimensions in which the shared operations see every source."""
        return self._reorder.target if self._reorder else self.episodes.meaning

    def with_dimension_order(self, names: Mapping[str, Sequence[str]]) -> "Plan":
        if not (old := self._reorder):
            return self.read_in_order(names)
        new = old.replace(target=old.target.in_order(names))
        return dataclasses.replace(
            self, operations=tuple(new if operation is old else operation for operation in self.operations)
        )

    def legends(self) -> list[tuple[str, Legend]]:
        """Of each source, with its name, after its own operations. A source may have several."""
        if self._reorder:
            return list(self._reorder.found)
        return list(dict.fromkeys((span.segment.source_name, span.segment.legend) for span in self.episodes.spans))

    def reorderings(self) -> list[str]:
        """Remarks on the sources whose vectors are brought into another order."""
        return list(_dimensions.reorderings(_dimensions.of_legends(self.legends()), self.common_legend))

    @property
    def folders(self) -> list[str]:
        """The places that belong to the sources, also those that links lead to."""
        # Where files were named one by one, the rest of their folder is no part of the source.
        files = {own.location for source in self.sources for own in source.segments if not may_grow(own)}
        named = {_files.parent(root) for root in self.roots if root in files}
        return [*self.roots, *(source.location for source in self.sources if source.location not in named)]

    def ranges(self, parts: list[EpisodeRange] | None = None) -> list[EpisodeRange]:
        """Divides all episodes, or these parts of them, into ranges that take a worker at most about a minute."""
        parts = [self.episodes] if parts is None else parts
        size = max(1, sum(part.decoded_bytes for part in parts))
        count = self.num_ranges or self._count(size)
        return [piece for part in parts for piece in part.split(max(1, round(count * part.decoded_bytes / size)))]

    @property
    def shares(self) -> int:
        """Into how many lots to deal the ranges, for a runner that must be told. Each lot costs its scheduler more."""
        is_costly, workers = (
            any(operation.is_costly for operation in self.operations),
            self.workers or _USUAL_RANGES // 4,
        )
        by_size = self.episodes.decoded_bytes // (_LARGEST_COSTLY_RANGE_BYTES if is_costly else _LARGEST_RANGE_BYTES)
        return max(1, min(self.episodes.count, max(workers, min(_MOST_SHARES, max(4 * workers, by_size)))))

    def _count(self, size: int) -> int:
        is_costly = any(operation.is_costly for operation in self.operations)
        is_unknown = any(isinstance(operation, MapEpisodes) for operation in self.operations)
        block = max((span.segment.block_bytes for span in self.episodes.spans), default=BLOCK_BYTES)
        smallest = block // 4 if is_costly or not self.workers else 2 * block
        count = max(
            math.ceil(size / (_LARGEST_COSTLY_RANGE_BYTES if is_costly else _LARGEST_RANGE_BYTES)),
            min(_USUAL_RANGES, size // smallest),
            min(_HASHED_RANGES * (self.workers or 1), size // smallest) if self.is_hashed else 1,
            _USUAL_RANGES // 2 if is_unknown else 1,
        )
        return math.ceil(count / (self.workers or 1)) * (self.workers or 1)
