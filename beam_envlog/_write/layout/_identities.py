"""Sees to it that no two episodes of a dataset share an index or an id."""

import numpy as np

from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._write.layout._keys import UNNAMED, Keys, name_hashes


def _changes(*columns: Array) -> Array:
    """Where sorted rows differ from the one before."""
    marks: Array = np.arange(len(columns[0])) == 0
    for column in columns:
        marks[1:] |= column[1:] != column[:-1]
    return marks


def _occurrences(*columns: Array) -> Array:
    """How many equal rows come before each of some sorted rows."""
    places = np.arange(len(columns[0]))
    return np.asarray(places - np.maximum.accumulate(np.where(_changes(*columns), places, 0)))


def distinct(keys: Keys, taken: Keys) -> Keys:
    """The keys with the indices and copies to store. `taken` are those of the episodes that the dataset has already.

    An index moves up only as far as it must, so index order stays. The pieces of one episode stay together.
    """
    if not len(taken.names) and _is_distinct(keys):
        return keys
    order = np.lexsort(keys.ranks)
    twins = np.empty(len(order), np.int64)  # which of several episodes with equal keys
    twins[order] = _occurrences(*(values[order] for values in keys.ranks))
    is_piece = keys.first_steps != _facts.WHOLE
    identity = (twins, is_piece, keys.copies, keys.names, keys.indices)
    order = np.lexsort(identity)
    opens = _changes(*(values[order] for values in identity))
    wholes = keys.take(order[opens])
    owners = np.empty(len(order), np.int64)
    owners[order] = np.cumsum(opens) - 1

    places = np.arange(len(wholes.indices))
    least = taken.indices.max() + 1 if len(taken.indices) else np.iinfo(np.int64).min
    indices = np.maximum(np.maximum.accumulate(wholes.indices - places), least) + places
    is_unnamed = wholes.copies == UNNAMED
    names = wholes.names.copy()
    names[is_unnamed] = name_hashes(list(map(str, indices[is_unnamed].tolist())))
    copies = _free_copies(names, np.maximum(wholes.copies, 1), is_piece[order[opens]], taken)
    return keys._replace(indices=indices[owners], names=names[owners], copies=copies[owners])


def _is_distinct(keys: Keys) -> bool:
    """The usual case, which is far quicker to tell than to sort for."""
    if not (keys.copies == 1).all() or not (keys.first_steps == _facts.WHOLE).all():
        return False
    return all(_changes(np.sort(values)).all() for values in (keys.indices, keys.names))


def _free_copies(names: Array, copies: Array, is_piece: Array, taken: Keys) -> Array:
    """The first to have an id keeps it. The others count on from the highest suffix that it has anywhere."""
    old = len(taken.names)
    names, copies = np.concatenate([taken.names, names]), np.concatenate([taken.copies, copies])
    # A piece's id goes on after the suffix, so it never equals that of a whole episode.
    names = names ^ np.concatenate([taken.first_steps != _facts.WHOLE, is_piece])
    order = np.lexsort((copies, names))
    late = order[~_changes(names[order], copies[order]) & (order >= old)]
    if len(late):
        late = late[np.lexsort((late, names[late]))]
        highest = copies[order][names[order].searchsorted(names[late], "right") - 1]
        copies[late] = highest + 1 + _occurrences(names[late])
    return copies[old:]


def renamed(block: Block, indices: Array, copies: Array) -> Block:
    """The block under what `distinct` decided."""
    stems = (
        _facts.split_copy(name)[0] if is_named else str(index)
        for name, is_named, index in zip(block.values("id"), block.values("is_named"), indices.tolist())
    )
    ids = [stem if copy == 1 else f"{stem}~{copy}" for stem, copy in zip(stems, copies.tolist())]
    return block.replace(index=indices, id=ids, is_named=True)
