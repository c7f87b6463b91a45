"""Finds the earlier episode that each one resembles most, and whether it is a copy, without comparing every pair.

Each path has a few landmarks that a copy of it would have too. A tree finds the episodes whose landmarks are nearest,
and `_traces.py` tests only those.
"""

import hashlib
import itertools
import pickle
from collections.abc import Iterator, Sequence

import numpy as np

from beam_envlog._model import _roles, _vectors
from beam_envlog._model._block import Block, group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog.operations._scores._evidence import Evidence
from beam_envlog.operations._scores._score import REASON, Score, Seen, Summaries, Suspect, Table, Verdict, unmeasured
from beam_envlog.operations._scores._traces import CHUNK_ROWS, MOST_KEPT, Match, Traces, packed

_LEAST_STEPS = 5
_SKETCH_ROWS = 6
_AXES = 6  # A tree is slow in more dimensions than these.
_ROWS_FOR_AN_AXIS = 12  # A short episode has fewer landmarks, so that their number stays below that of the rows.
_NEIGHBOURS = 3
_MOST_TESTED = 4  # Each episode proposes this many others.
_FEW = 40  # Among so few episodes, every pair is tested.
_LISTED = 20
# An episode with one of these reasons does have joints to compare.
_STILL, _SHORT, _FIRST = OWN_REASONS = "nothing in it moves", "it has too few steps", "no earlier one has its joints"
Copies = dict[int, tuple[int, Match]]  # Each copy has the episode that it was made from.


def _vector(block: Block, names: Sequence[str]) -> tuple[Array, list[Array]]:
    """The numbers of these fields that are compared within a tolerance, and what is left over and must be equal."""
    leaves, rows = dict(_vectors.called(block.columns, names)), int(block.bounds[-1])
    columns = [own for path, own in _vectors.in_order(block.columns) if path in leaves]
    numbers = [own.reshape(rows, -1) for own in columns if own.dtype.kind in "biuf"]
    with np.errstate(all="ignore"):
        values = np.concatenate([np.zeros((rows, 0)), *numbers], axis=1, dtype=np.float32)
    values[~(np.abs(values) < 1e18)] = 0  # A copy has its gaps in the same places.
    others = [own for own in columns if own.dtype.kind not in "biuf"]
    return values[:, :MOST_KEPT], others + [values[:, MOST_KEPT:]] * (values.shape[1] > MOST_KEPT)


def _digests(columns: list[Array], bounds: Array) -> Array:
    digests = np.full(len(bounds) - 1, b"", object)
    for slot, (start, stop) in enumerate(itertools.pairwise(bounds.tolist()) if columns else ()):
        parts = [own[start:stop].tobytes() if own.dtype.kind == "f" else own[start:stop].tolist() for own in columns]
        digests[slot] = hashlib.sha256(pickle.dumps(parts)).digest()
    return digests


def _measure(seen: Seen) -> Table:
    block, roles = seen.block, seen.once(_roles.of)
    states, actions = (_roles.fields(roles, role) for role in (_roles.STATE, _roles.ACTION))
    state, left_of_state = _vector(block, states or actions)
    if not state.shape[1]:
        return unmeasured(block, "its state is not numbers of one shape")
    action, left_of_action = _vector(block, actions if states else ())
    table = packed(state, action, block.bounds) | {"digest": _digests(left_of_state + left_of_action, block.bounds)}
    reasons = np.full(len(block), None, object)
    reasons[(table["high"] == table["low"])[:, : state.shape[1]].all(axis=1)] = _STILL
    reasons[block.lengths < _LEAST_STEPS] = _SHORT
    return table | {REASON: reasons}


def _directions(width: int) -> Array:
    """The same on every run, and at right angles as far as the width allows."""
    square = np.random.RandomState(0).normal(size=(max(width, _AXES), _AXES))
    return np.asarray(np.linalg.qr(square)[0][:width], np.float32)


def _first_of_each(owners: Array) -> Array:
    return np.flatnonzero(np.diff(owners, prepend=-1))


def _landmarks(points: Array, lengths: Array) -> Iterator[tuple[Array, Array]]:
    """The episodes and places of a path's extremes along each axis, and of where it first crosses a fixed plane.

    A cut leaves some of the extremes, unless the path is straight. The crossings serve for that.
    """
    starts, owners = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(lengths)), lengths)
    for axis, along in enumerate(np.ascontiguousarray(points.T)):
        is_wanted = lengths >= axis * _ROWS_FOR_AN_AXIS
        for extreme in (np.minimum, np.maximum) if axis < 4 else ():
            rows = np.flatnonzero(along == np.repeat(extreme.reduceat(along, starts), lengths))
            rows = rows[_first_of_each(owners[rows])][is_wanted]
            yield owners[rows], points[rows]
        cells = np.floor(along.clip(-1e6, 1e6) * 8).astype(np.int32)
        rows = np.flatnonzero((cells[1:] != cells[:-1]) & (owners[1:] == owners[:-1]) & is_wanted[owners[1:]])
        planes = np.maximum(cells[rows], cells[rows + 1])
        # Every episode prefers the same planes, so a part of a path is likely to choose as the whole does.
        order = np.argsort(owners[rows] << 16 | (planes.astype(np.int64) * 40503 + 12345) & 0xFFFF, kind="stable")
        chosen = order[_first_of_each(owners[rows[order]])]
        rows, planes = rows[chosen], planes[chosen]
        shares = ((planes / 8 - along[rows]) / (along[rows + 1] - along[rows])).astype(np.float32)
        yield owners[rows], points[rows] + shares[:, None] * (points[rows + 1] - points[rows])


def _outlines(traces: Traces) -> tuple[Array, Array, Array]:
    """Each episode at a few evenly spaced times, and the episodes and places of all landmarks."""
    centre, directions = traces.values(np.arange(1))[0], _directions(len(traces.scale))
    sketches, owners, places = [], [], []
    for start, stop in group_by_size(traces.lengths, CHUNK_ROWS):
        values, lengths = (traces.values(np.arange(start, stop)) - centre) / traces.scale, traces.lengths[start:stop]
        times = (np.cumsum(lengths) - lengths)[:, None] + np.linspace(0, lengths - 1, _SKETCH_ROWS, axis=1)
        sketches.append(values[np.rint(times).astype(int)].reshape(len(lengths), -1))
        for own, points in _landmarks(np.einsum("ij,jk->ik", values, directions, optimize=True), lengths):
            owners.append(own + start)
            places.append(points)
    return np.concatenate(sketches), np.concatenate(owners), np.concatenate(places)


def _neighbours(owners: Array, points: Array) -> tuple[Array, Array, Array]:
    """Pairs of episodes that have points near each other, with the distance between those."""
    from scipy.spatial import KDTree

    # A tree is slow on equal points, such as a simulator's start, so those are chained to each other instead.
    keys = (points.view(np.uint32) * (np.arange(1, 2 * _AXES, 2, dtype=np.uint64) ** np.uint64(17))).sum(axis=1)
    order = np.lexsort((owners, keys))
    owners, is_new = owners[order], np.concatenate([[True], np.diff(keys[order]) != 0])
    again = np.flatnonzero(~is_new)
    tree, firsts = KDTree(points[order[is_new]], balanced_tree=False), owners[is_new]
    # Asking in the tree's own order keeps its nodes in the cache.
    distances, found = tree.query(tree.data[tree.indices], range(2, _NEIGHBOURS + 2), eps=6)
    is_found = np.isfinite(distances)
    return (
        np.concatenate([owners[again], np.repeat(firsts[tree.indices], _NEIGHBOURS)[is_found.ravel()]]),
        np.concatenate([owners[again - 1], firsts[found[is_found]]]),
        np.concatenate([np.zeros(len(again)), distances[is_found]]),
    )


def _candidates(sketches: Array, owners: Array, places: Array) -> tuple[Array, Array]:
    """Pairs of a later and an earlier episode. Every episode but the first is the later of some pair."""
    count = len(sketches)
    if count <= _FEW:
        later, earlier = np.tril_indices(count, -1)
        return later, earlier
    own, other, distances = _neighbours(owners, places)
    is_pair = own != other
    pairs, which = np.unique(own[is_pair] * count + other[is_pair], return_inverse=True)
    # Several near landmarks count for more than one that is equal, which may be a shared start.
    votes = np.bincount(which, 1 / (distances[is_pair] + 0.003))
    pairs = pairs[np.lexsort((-votes, pairs // count))]
    pairs = pairs[np.arange(len(pairs)) - (pairs // count).searchsorted(pairs // count) < _MOST_TESTED]
    alike = _neighbours(np.arange(count), sketches @ _directions(sketches.shape[1]))
    own = np.concatenate([pairs // count, alike[0], np.arange(1, count)])
    other = np.concatenate([pairs % count, alike[1], np.arange(count - 1)])
    return _in_order(own, other, count)


def _in_order(own: Array, other: Array, count: int) -> tuple[Array, Array]:
    """The later and the earlier episode of each different pair."""
    pairs = np.sort((np.maximum(own, other) * count + np.minimum(own, other))[own != other])
    pairs = pairs[_first_of_each(pairs)]
    return pairs // count, pairs % count


def _copies(traces: Traces, later: Array, earlier: Array) -> Copies:
    """The pairs are in order, so that a copy names the first episode that it matches.

    The earlier of two is the copy only if it could be made from the later and not the reverse, as a part of it is.
    """
    copies: Copies = {}
    parents = list(range(len(traces)))

    def root(slot: int) -> int:
        while parents[slot] != slot:
            parents[slot] = slot = parents[parents[slot]]
        return slot

    def is_settled(copy: int, original: int) -> bool:
        return copy in copies or root(original) == copy  # One episode of each family must stay.

    def test(later: Array, earlier: Array) -> None:
        for pairs in ((later, earlier), (earlier, later)):
            for copy, original, match in traces.matches(*pairs, settled=is_settled):
                copies[copy], parents[copy] = (original, match), original

    test(later, earlier)
    # Among many copies of one episode, all the neighbours of one may be later than it is. So the head of each family
    # is tested against the head of each family that it has neighbours in, until no more families join.
    roots, known = np.arange(len(traces)), 0
    while len(copies) > known:
        before, known = roots.copy(), len(copies)
        roots[list(copies)] = list(map(root, copies))
        is_new = (roots != before)[later] | (roots != before)[earlier]
        test(*_in_order(roots[later[is_new]], roots[earlier[is_new]], len(traces)))
    return copies


def _compared(traces: Traces) -> tuple[Array, Copies]:
    sketches, owners, places = _outlines(traces)
    later, earlier = _candidates(sketches, owners, places)
    squares = np.full(len(traces), np.nan)
    for start in range(0, len(later), CHUNK_ROWS):
        own, other = later[start : start + CHUNK_ROWS], earlier[start : start + CHUNK_ROWS]
        gaps = sketches[own] - sketches[other]
        np.fmin.at(squares, own, np.einsum("ij,ij->i", gaps, gaps).astype(float))
    distances = np.sqrt(squares / (_SKETCH_ROWS * max(np.isfinite(traces.scale).sum(), 1)))
    copies = _copies(traces, later, earlier)
    distances[list(copies)] = [match.distance for _, match in copies.values()]
    return distances, copies


def _resemblances(table: Table, rows: Array) -> tuple[Array, Copies]:
    """The distances of these rows, and the copies by their rows. Only the first of equal paths is searched for."""
    traces, distances = Traces(table, rows), np.zeros(len(rows))
    originals = traces.originals()
    is_first = originals == np.arange(len(rows))
    firsts, repeats = rows[is_first], np.flatnonzero(~is_first)
    distances[is_first], found = _compared(Traces(table, firsts) if len(repeats) else traces)
    copies = {int(firsts[slot]): (int(firsts[other]), match) for slot, (other, match) in found.items()}
    for slot in repeats[traces.are_telling(repeats)].tolist():
        copies[int(rows[slot])] = int(rows[originals[slot]]), Match(0, 0, int(traces.lengths[slot]) - 1, 1)
    return distances, copies


def _evidence(summaries: Summaries, row: int, other: int, match: Match) -> Evidence:
    name, steps = summaries["id"][other], f"steps {match.first_step:,} to {match.last_step:,} of "
    missing = summaries["num_steps"][other] - 1 - match.last_step + match.first_step
    text = f"it is nearly the same as {steps if missing > 2 * abs(match.stride - 1) else ''}{name}"
    text += f", at {1 / match.stride:.2g} times the rate" if match.stride != 1 else ""
    own, others = (summaries["split"][place] or DEFAULT_SPLIT for place in (row, other))
    return Evidence(text + (f"; it is in {own}, and that is in {others}" if own != others else ""), repeats=name)


def _judge(summaries: Summaries) -> Verdict:
    values, suspects, leaks = np.full(len(summaries), np.nan), {}, []
    widths = summaries["width"] * (MOST_KEPT + 1) + summaries["action_width"]
    for width in np.unique(widths):
        rows = np.flatnonzero(widths == width)
        values[rows], copies = _resemblances(summaries.table, rows)
        for row, (other, match) in sorted(copies.items()):
            suspects[row] = _evidence(summaries, row, other, match)
            splits = [summaries["split"][place] or DEFAULT_SPLIT for place in (row, other)]
            if splits[0] != splits[1]:
                leaks.append({"ids": [summaries["id"][row], summaries["id"][other]], "splits": splits})
    pooled = {"copies_across_splits": {"count": len(leaks), "pairs": leaks[:_LISTED]}}
    return Verdict(values, suspects, _FIRST, pooled)


NEAREST = Score(
    "nearest",
    "share of range",
    "The distance to the most similar earlier episode that was found, over the joints' usual range.",
    ((_roles.STATE, _roles.ACTION),),
    _measure,
    _judge,
    Suspect("near_duplicate", "near duplicate"),
    worst="low",
    infinite_if=_FIRST,
)
