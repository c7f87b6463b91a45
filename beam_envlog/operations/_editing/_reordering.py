"""Brings the vectors of all sources into one order, once each source has had its own operations."""

from collections.abc import Iterator
from dataclasses import dataclass

from beam_envlog._model import _naming
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend
from beam_envlog.operations._operation import (
    Edit,
    Uses,
)


@dataclass(frozen=True)
class Reorder(Edit):
    """Later operations may pick dimensions by position, which must then mean the same in every source.

    Attributes:
        target: Has the order of the dimensions, and the forms of the rotations.
        found: The legend with which each source arrives, for warnings.
    """

    is_implied = True
    target: Legend
    found: tuple[tuple[str, Legend], ...]

    @property
    def description(self) -> str:
        return "reorder dimensions"

    @property
    def uses(self) -> Uses:
        return Uses()

    def apply(self, block: Block) -> Iterator[Block]:
        target = block.legend.with_dimension_names(self.target.dimension_names).with_groups(self.target.groups)
        if block.legend.is_aligned_with(target):
            return iter([block])
        return (_naming.aligned(run, target) for run in block.runs())
