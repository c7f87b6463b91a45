"""Gives labels the numbers that another legend has for their names."""

from typing import Any

import numpy as np

from beam_envlog._model import _columns, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._tree import Path


def relabelled(block: Block, target: Legend) -> Block:
    """The block must share its columns, and `target` must know all of its labels."""
    labels = {name: note._replace(labels=target.note(name).labels) for name, note in block.legend.notes if note.labels}
    legend, numbers = block.legend.with_notes(labels), block.legend.renumberings(target)
    if not numbers:
        return block.replace(legend=legend) if labels else block

    def renumber(path: Path, value: Any) -> Any:
        table = numbers.get(_tree.name_of(path))
        return value if table is None else _renumbered(np.array(table), value)

    columns = _rows.blank_filler(block, _tree.map_paths(renumber, block.columns))
    metadata = [_tree.map_paths(renumber, value, (METADATA,)) for value in block.values("metadata")]
    return block.with_columns(columns, legend, metadata=metadata)


def _renumbered(table: Any, value: Any) -> Any:
    if value is None:
        return None
    array = np.asarray(value)
    if array.dtype == object:
        return _columns.object_array([_renumbered(table, item) for item in array])
    known = (array >= 0) & (array < len(table))  # TFDS has -1 for no label
    result = np.where(known, table[np.where(known, array, 0).astype(int)], array)
    return result.item() if isinstance(value, int) else result[()]
