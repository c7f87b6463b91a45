"""Brings episodes to another legend: labels get its numbers, and the dimensions of vectors its order."""

from typing import Any

import numpy as np

from beam_envlog._model import _columns, _rows, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._tree import Path
from beam_envlog.errors import UsageError


def aligned(block: Block, target: Legend) -> Block:
    """The block must share its columns, and `target` must know all of its labels."""
    numbers, orders = block.legend.renumberings(target), block.legend.reorderings(target)
    labels = {name: note._replace(labels=target.note(name).labels) for name, note in block.legend.notes if note.labels}
    if not (labels or orders):
        return block
    names = {name: target.dimension_names[name] for name in orders}
    legend = block.legend.with_notes(labels).with_dimension_names(names)
    if not (numbers or orders):
        return block.replace(legend=legend)

    def change(path: Path, value: Any) -> Any:
        name = _tree.name_of(path)
        value = renumbered(np.array(numbers[name]), value) if name in numbers else value
        return _reordered(name, orders[name], value) if name in orders else value

    columns = _rows.blank_filler(block, _tree.map_paths(change, block.columns))
    metadata = [_tree.map_paths(change, value, (METADATA,)) for value in block.values("metadata")]
    return block.with_columns(columns, legend, metadata=metadata)


def _reordered(name: str, order: list[int], value: Any) -> Any:
    if value is None:
        return None
    if value.dtype == object and value.ndim == 1:
        return _columns.object_array([_reordered(name, order, row) for row in value])
    if value.shape[-1] != len(order):
        raise UsageError(
            f"{name} has {value.shape[-1]} dimensions and {len(order)} names, so it cannot be brought into the order "
            "of the other sources. Give the right names with `SetNames`."
        )
    return value[..., order]


def renumbered(table: Any, value: Any) -> Any:
    if value is None:
        return None
    array = np.asarray(value)
    if array.dtype == object:
        return _columns.object_array([renumbered(table, item) for item in array])
    known = (array >= 0) & (array < len(table))  # TFDS has -1 for no label
    result = np.where(known, table[np.where(known, array, 0).astype(int)], array)
    return result.item() if isinstance(value, int) else result[()]
