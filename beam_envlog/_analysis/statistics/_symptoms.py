"""What can be seen to be wrong with an episode by looking at it alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from beam_envlog._analysis.statistics import _teleoperation
from beam_envlog._model import _columns, _identity, _roles, _rows, _tasks, _tree, _vectors
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import Path
from beam_envlog.operations._scores._evidence import Evidence, place_name
from beam_envlog.operations._scores._prints import Prints

_LEAST_ROWS = 4  # In fewer rows, stillness means nothing.
Faults = Iterator[tuple[str, int, Evidence]]  # Each is a kind of suspect, and the slot of an episode.


class Symptoms(NamedTuple):
    evidence: dict[str, Array]  # For each kind of suspect that is found, it has an `Evidence` or None for each episode.
    digests: Array  # These are equal for episodes with equal steps.
    motions: Array  # Each says how far an episode's state ranges, or is NaN. It is -1 where no action is taken.
    motion_fields: Array  # Each names the field that shows an episode's motion.


def examine(block: Block, prints: dict[Path, Prints]) -> Symptoms:
    roles = _roles.of(block)
    states, actions = (
        _vectors.called(block.columns, _roles.fields(roles, own)) for own in (_roles.STATE, _roles.ACTION)
    )
    searched = {path: own for path, own in _tree.leaves(block.columns) if path not in prints or own.dtype.kind == "f"}
    evidence = defaultdict[str, Array](lambda: np.full(len(block), None, object))
    faults = [_non_finite_values(block, searched), _teleoperation.examine(block, states, actions), _incomplete(block)]
    faults += [_camera_faults(block, _tree.name_of(path), own) for path, own in prints.items()]
    for kind, slot, found in itertools.chain(*faults):
        evidence[kind][slot] = evidence[kind][slot] or found
    light = _tree.map_paths(lambda path, column: prints[path].checksums if path in prints else column, block.columns)
    digests = np.frombuffer(b"".join(_identity.step_digests(block.with_rows(light))), "<u8")[::2]
    motions = _motions(block, states, actions)
    names = np.array([_tree.name_of(own[0][0]) if own else None for own in (states, actions)], object)
    return Symptoms(dict(evidence), digests, motions, names[(motions < 0).astype(int)])


def _non_finite_values(block: Block, columns: dict[Path, Array]) -> Faults:
    for path, column in columns.items():
        if (marked := _non_finite(column)) is None:
            continue
        rows, field = np.flatnonzero(marked), _tree.name_of(path)
        slots, firsts = np.unique(block.bounds.searchsorted(rows, "right") - 1, return_index=True)
        for slot, row in zip(slots.tolist(), rows[firsts].tolist()):
            values, step = np.concatenate(list(_columns.numbers_in(column[row]))), row - int(block.bounds[slot])
            dimension = int(np.isfinite(values).argmin())
            shape = np.shape(column[row]) if np.size(column[row]) == len(values) else values.shape
            place = place_name(field, dimension, shape, block.legend.note(field).dimensions)
            what = "NaN" if np.isnan(values[dimension]) else "infinite"
            yield "non_finite", slot, Evidence(f"{place} is {what} at step {step:,}", field, dimension, step)


def _camera_faults(block: Block, field: str, prints: Prints) -> Faults:
    for slot, (start, stop) in enumerate(itertools.pairwise(block.bounds.tolist())):
        length, blanks = stop - start, np.flatnonzero(prints.is_blank[start:stop])
        if 2 * len(blanks) > length:
            text = f"{field} is of one colour in {len(blanks):,} of {length:,} frames, from step {blanks[0]:,} on"
            yield "blank_camera", slot, Evidence(text, field, step=int(blanks[0]))
        elif steps := prints.freeze(start, stop):
            text = f"{field} shows the same frame from step {steps[0]:,} to {steps[-1]:,}"
            yield "frozen_camera", slot, Evidence(text, field, step=steps[0])


def _incomplete(block: Block) -> Faults:
    for slot in np.flatnonzero((block.fact("ending") == "unfinished") & (block.fact("first_step") < 0)).tolist():
        last = int(block.lengths[slot]) - 1
        yield "unfinished", slot, Evidence(f"it stops at step {last:,}, which is not marked as its last", step=last)
    tasks = _tasks.tasks_of(block)
    if any(tasks.places):
        has_text = np.logical_or.reduceat([bool(task and task.strip()) for task in tasks.by_row], block.bounds[:-1])
        for slot in np.flatnonzero(~has_text).tolist():
            if place := tasks.places[slot]:
                yield "empty_instruction", slot, Evidence(f"{place} holds no text", place)


def _non_finite(column: Array) -> Array | None:
    if column.dtype.kind == "f":
        finite = np.isfinite(column)
        return None if finite.all() else np.asarray(~finite.all(axis=tuple(range(1, column.ndim))))
    if column.dtype != object or _columns.text_kind(column):
        return None
    return np.array(
        [
            any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in _columns.numbers_in(value))
            for value in column
        ]
    )


def _motions(block: Block, states: _vectors.Leaves, action_fields: _vectors.Leaves) -> Array:
    """A vector of actions that is all zeros counts too, as a state may hold a clock."""
    starts, spans = block.bounds[:-1], []
    with np.errstate(all="ignore"):
        for _, column in states:
            if column.dtype != object and column.size:
                low, high = (
                    extreme.reduceat(column, starts).reshape(len(block), -1) for extreme in (np.minimum, np.maximum)
                )
                spans.append(np.square(high.astype(float) - low).sum(axis=1))
        motions = np.sqrt(np.sum(spans, axis=0)) if spans else np.full(len(block), np.nan)
    actions = [column for _, column in action_fields if column.dtype.kind == "f"]
    if sum(column[0].size for column in actions) > 1:
        is_idle = np.logical_and.reduce(list(map(_columns.is_zero, actions))) | _rows.marks(
            block.filler_rows, block.num_rows
        )
        motions[np.logical_and.reduceat(is_idle, starts)] = -1
    return np.where(block.lengths >= _LEAST_ROWS, motions, np.nan)
