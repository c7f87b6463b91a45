"""Sees to it that no two episodes of a dataset share an index or an id."""

import numpy as np

from beam_envlog._model import _facts
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._write._roster import UNNAMED, Roster, name_hashes


def _starts_of_runs(*columns: Array) -> Array:
    """Which rows of a sorted table differ from the row before."""
    marks: Array = np.arange(len(columns[0])) == 0
    for column in columns:
        marks[1:] |= column[1:] != column[:-1]
    return marks


def _equal_rows_before(*columns: Array) -> Array:
    """For each row of a sorted table, how many equal rows come before it."""
    places = np.arange(len(columns[0]))
    return np.asarray(places - np.maximum.accumulate(np.where(_starts_of_runs(*columns), places, 0)))


def distinct(roster: Roster, taken: Roster) -> Roster:
    """The roster with the indices and copies to store. `taken` is that of the episodes that the dataset has already.

    For example, two episodes that both have the index 4 and the id `run/4` become 4 `run/4` and 5 `run/4~2`.
    """
    if not len(taken.names) and _is_distinct(roster):
        return roster
    episodes, episode_of_entry = uncut_episodes(roster)
    indices = _rising_indices(episodes.indices, taken.indices)
    names, is_unnamed = episodes.names.copy(), episodes.copies == UNNAMED
    names[is_unnamed] = name_hashes(list(map(str, indices[is_unnamed].tolist())))
    leaders, followed = np.unique(_first_siblings(roster, episode_of_entry, len(names)), return_inverse=True)
    own = episodes.take(leaders)
    copies = _free_copies(names[leaders], np.maximum(own.copies, 1), own.first_steps != _facts.WHOLE, taken)[followed]
    return roster._replace(
        indices=indices[episode_of_entry], names=names[episode_of_entry], copies=copies[episode_of_entry]
    )


def uncut_episodes(roster: Roster) -> tuple[Roster, Array]:
    """One entry for each uncut episode, in index order, and for each given entry the number of its episode.

    The pieces of an episode go together. Entries that are equal in every way belong to different episodes.
    """
    order = np.lexsort(roster.ranks)
    repetition = np.empty(len(order), np.int64)
    repetition[order] = _equal_rows_before(*(values[order] for values in roster.ranks))
    identity = (repetition, roster.first_steps != _facts.WHOLE, roster.copies, roster.names, roster.indices)
    order = np.lexsort(identity)
    starts_episode = _starts_of_runs(*(values[order] for values in identity))
    episode_of_entry = np.empty(len(order), np.int64)
    episode_of_entry[order] = np.cumsum(starts_episode) - 1
    return roster.take(order[starts_episode]), episode_of_entry


def _first_siblings(roster: Roster, episode_of_entry: Array, count: int) -> Array:
    """For each episode the first that shares its id by right, which is mostly itself.

    The pieces in a dataset are read under an index each. They share their id as long as no two start at one step.
    """
    firsts, pieces = np.arange(count), np.flatnonzero((roster.first_steps != _facts.WHOLE) & (roster.copies != UNNAMED))
    if len(pieces):
        pieces = pieces[np.lexsort((roster.first_steps[pieces], roster.copies[pieces], roster.names[pieces]))]
        own, episodes = roster.take(pieces), episode_of_entry[pieces]
        opens = _starts_of_runs(own.names, own.copies)
        starts, groups = np.flatnonzero(opens), np.cumsum(opens) - 1
        is_one = np.logical_and.reduceat(_starts_of_runs(own.names, own.copies, own.first_steps), starts)[groups]
        firsts[episodes[is_one]] = np.minimum.reduceat(episodes, starts)[groups][is_one]
    return firsts


def _rising_indices(indices: Array, taken: Array) -> Array:
    """Raises each of some sorted indices only as far as it must go to exceed the one before, and all that are taken."""
    places = np.arange(len(indices))
    least = taken.max() + 1 if len(taken) else np.iinfo(np.int64).min
    return np.asarray(np.maximum(np.maximum.accumulate(indices - places), least) + places)


def _is_distinct(roster: Roster) -> bool:
    """The usual case, which is far quicker to tell than to sort for."""
    if not (roster.copies == 1).all() or not (roster.first_steps == _facts.WHOLE).all():
        return False
    return all(_starts_of_runs(np.sort(values)).all() for values in (roster.indices, roster.names))


def _free_copies(names: Array, copies: Array, is_piece: Array, taken: Roster) -> Array:
    """The first to have an id keeps it. The others count on from the highest suffix that it has anywhere."""
    num_taken = len(taken.names)
    names, copies = np.concatenate([taken.names, names]), np.concatenate([taken.copies, copies])
    # A piece's id goes on after the suffix, so it never equals that of a whole episode. One flipped bit parts them.
    names = names ^ np.concatenate([taken.first_steps != _facts.WHOLE, is_piece])
    order = np.lexsort((copies, names))
    colliding = order[~_starts_of_runs(names[order], copies[order]) & (order >= num_taken)]
    if len(colliding):
        colliding = colliding[np.lexsort((colliding, names[colliding]))]
        last_of_name = names[order].searchsorted(names[colliding], "right") - 1
        copies[colliding] = copies[order][last_of_name] + 1 + _equal_rows_before(names[colliding])
    return copies[num_taken:]


def renamed(block: Block, indices: Array, copies: Array) -> Block:
    """The block under what `distinct` decided."""
    stems = (
        _facts.split_copy(name)[0] if is_named else str(index)
        for name, is_named, index in zip(block.values("id"), block.values("is_named"), indices.tolist())
    )
    ids = [stem if copy == 1 else f"{stem}~{copy}" for stem, copy in zip(stems, copies.tolist())]
    return block.replace(index=indices, id=ids, is_named=True)
