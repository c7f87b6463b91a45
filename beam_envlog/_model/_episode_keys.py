"""An episode's key: a hash of the numbers that it had when it was first read.

Outputs store keys, so what is hashed here, and in which order, must never change.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from beam_envlog._model import _columns, _facts, _identity, _images, _roles, _tree, _vectors
from beam_envlog._model._block import Block, group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import Path, Tree

PREFIX = "k"  # With a letter before its digits, no spreadsheet takes a key for a number.
PATTERN = re.compile(rf"{PREFIX}[0-9a-f]{{16}}", re.IGNORECASE)
_TABLE_BYTES = 512 << 10  # The rows are brought side by side this much at a time, which stays in the cache.


def is_hashed(path: Path, column: Array, legend: Legend) -> bool:
    """It goes by the shape and the name alone, so that no value and no other episode can change the answer."""
    name, value = _tree.name_of(path), _images.first_value(column)
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        return False
    if _roles.is_bookkeeping(name) or _roles.has_shape_of_picture(value.shape):
        return False
    return not (note := legend.note(name)).labels and not note.is_score


def _hashed(columns: Tree, legend: Legend) -> list[Array]:
    return [column for path, column in _vectors.in_order(columns) if is_hashed(path, column, legend)]


def _table(columns: Sequence[Array], start: int, stop: int) -> Array:
    """As float64, so that a copy with other types of numbers has the same key."""
    parts = [column[start:stop].reshape(stop - start, -1) for column in columns if column.dtype != object]
    table, at = np.empty((stop - start, sum(part.shape[1] for part in parts))), 0
    for part in parts:
        if (width := part.shape[1]) == 1:
            table[:, at] = part[:, 0]
        elif width:
            # NumPy copies a row that is one item far faster than a row of a few numbers.
            row = f"V{8 * width}"
            table[:, at : at + width].view(row)[...] = np.ascontiguousarray(part, np.float64).view(row)
        at += width
    return table


def _update(digest: Any, columns: Sequence[Array], start: int, stop: int) -> None:
    """Row by row, so that the pieces of a long episode give the key of the whole."""
    irregular = [column for column in columns if column.dtype == object]
    step = 1 if irregular else max(1, _TABLE_BYTES // (8 * _width(columns) or 1))
    for first in range(start, stop, step):
        digest.update(_table(columns, first, min(stop, first + step)).ravel())
        for numbers in (own for column in irregular for own in _columns.numbers_in(column[first])):
            digest.update(np.ravel(numbers).astype(np.float64))


def _width(columns: Sequence[Array]) -> int:
    return sum(math.prod(column.shape[1:]) for column in columns)


def _of_columns(columns: Sequence[Array], bounds: Array) -> list[str]:
    keys: list[str] = []
    row_bytes, is_regular = 8 * _width(columns), all(column.dtype != object for column in columns)
    for low, high in group_by_size(np.diff(bounds) * row_bytes, _TABLE_BYTES):
        start, stop = int(bounds[low]), int(bounds[high])
        if high - low > 1 and is_regular:
            content, digest = _table(columns, start, stop).ravel().data.cast("B"), xxhash.xxh3_64_hexdigest
            edges = ((bounds[low : high + 1] - start) * row_bytes).tolist()
            keys += [PREFIX + digest(content[first:last]) for first, last in itertools.pairwise(edges)]
            continue
        for first, last in itertools.pairwise(bounds[low : high + 1].tolist()):
            _update(whole := xxhash.xxh3_64(), columns, first, last)
            keys.append(PREFIX + whole.hexdigest())
    return keys


def of_pieces(pieces: Iterable[Block]) -> str:
    """For one episode, which may come in several blocks."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        if _width(columns := _hashed(piece.columns, piece.legend)):
            _update(digest, columns, 0, piece.num_rows)
        else:
            digest.update(b"".join(_identity.step_digests(_without_scores(piece))))
    return PREFIX + digest.hexdigest()


def _without_scores(block: Block) -> Block:
    def kept(path: Path, column: Array) -> Array | None:
        return None if block.legend.note(_tree.name_of(path)).is_score else column

    return block.with_columns(_tree.map_paths(kept, block.columns))


def _taking(block: Block) -> Callable[[], list[str]]:
    """It holds on to the numbers alone, and not to pictures. An episode without numbers goes by all that it has."""
    parts: list[Callable[[], list[str]]] = []
    for run in block.runs():
        if _width(columns := _hashed(run.columns, run.legend)):
            parts.append(functools.partial(_of_columns, columns, run.bounds))
        else:
            parts.append(functools.partial(_of_everything, run))
    return lambda: [key for part in parts for key in part()]


def _of_everything(block: Block) -> list[str]:
    return [of_pieces([block.take([slot])]) for slot in range(len(block))]


def as_it_is(block: Block) -> list[str]:
    """The keys that these episodes would get if they were first read now."""
    return _taking(block)()


def pending(block: Block, take: Callable[[], list[str]]) -> Block:
    """The block with keys that are taken when one is first asked for, so that a job without any pays nothing."""
    once = functools.cache(take)
    return block.replace(key=list(zip(itertools.repeat(once), range(len(block)))))


def keyed(block: Block) -> Block:
    """For episodes that are decoded whole, and that are read for the first time."""
    return pending(block, _taking(block))


def settled(block: Block) -> Block:
    """With the text of every key. An episode that was made in Python, and never read, gets one of what it holds now."""
    keys = block.values("key")
    if all(keys) and set(map(type, keys)) == {str}:
        return block
    keys = _facts.taken_keys(block.fact("key")).tolist()
    return block.replace(key=keys if all(keys) else [own or new for own, new in zip(keys, as_it_is(block))])


def keys_of(block: Block) -> list[str]:
    return settled(block).values("key")
