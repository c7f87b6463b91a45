"""What the TFRecord writer does to episodes where they are read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from beam_envlog._model import _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog.operations._rounding import require_harmless_rounding
from beam_envlog.operations._step import Step


@dataclass(frozen=True)
class AddMissingFlags(Step):
    """RLDS requires them, and an episode that was made by hand may have none."""

    is_implied = True

    @property
    def description(self) -> str:
        return "add RLDS's flags"

    def apply(self, block: Block) -> Iterator[Block]:
        is_made_by_hand = block.legend.rows == "rlds" and not block.fact("source").all()
        return super().apply(block) if is_made_by_hand else iter([block])

    def change(self, block: Block) -> Iterator[Block]:
        yield block.with_columns(_rows.new_flags(block.bounds, block.fact("ending") == "terminated") | block.columns)


@dataclass(frozen=True)
class CheckRounding(Step):
    is_implied = True

    @property
    def description(self) -> str:
        return "check the rounding to float32"

    def change(self, block: Block) -> Iterator[Block]:
        for path, column in _tree.leaves(block.columns):
            if column.dtype == np.float64:
                require_harmless_rounding(_tree.name_of(path), column, block.bounds, "The vla preset")
        yield block
