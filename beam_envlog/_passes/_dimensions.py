"""What follows where sources name or group the dimensions of a field in different ways."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from beam_envlog._model import _groups, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import Legend, Note
from beam_envlog._model._picture_layout import white_of
from beam_envlog._passes import _depths
from beam_envlog._passes._tally import Tally
from beam_envlog.errors import UsageError

Names = tuple[str, ...]
Named = tuple[str, Note, str]  # This is a field, what is known of its dimensions, and a source in which that holds.
_LISTED_NAMES, _LISTED_SOURCES = 16, 3


def of_legends(legends: Iterable[tuple[str, Legend]]) -> list[Named]:
    return [(*entry, source) for source, legend in legends for entry in legend.vectors.items()]


def of_tally(tally: Tally) -> list[Named]:
    return [(field, note, min(sources)) for (field, note), sources in tally.dimensions.items()]


def note(tally: Tally, block: Block) -> None:
    _note_white(tally, block)
    _depths.note(tally.depths, block)
    for entry in block.legend.vectors.items():
        if entry not in tally.dimensions and any(_tree.find(tree, entry[0]) for tree in block.trees):
            tally.dimensions[entry] = {block.values("source")[0]}


def _note_white(tally: Tally, block: Block) -> None:
    """By the first frame. One that holds only 0 and 1 shows nothing."""
    for tree in block.trees if any(column.ndim > 2 for _, column in _tree.leaves(tuple(block.trees))) else ():
        for path, field in _roles.pictures(block.legend, tree).items():
            frame = _tree.get(tree, path)[0]
            white = white_of(frame) if isinstance(frame, np.ndarray) and not field.is_depth else None
            if white == 255 or (white and (frame % 1).any()):
                tally.whites.setdefault((field.name, white), set()).add(block.values("source")[0])


def refuse_unlike_cameras(tally: Tally) -> None:
    for (name, white), sources in tally.whites.items():
        if white == 1 and (others := tally.whites.get((name, 255), set()) - sources):
            raise UsageError(
                f"The camera {name} runs from 0 to 1 in {min(sources)}, and to 255 in {min(others)}. Bring them to one "
                "scale with `SetField`, in a recipe."
            )


def _sorted(seen: Iterable[Named]) -> list[Named]:
    return sorted(seen, key=lambda entry: (entry[0], entry[1].dimensions, entry[2]))


def _distinct(seen: Iterable[Named]) -> Iterator[list[Named]]:
    for _, entries in itertools.groupby(_sorted(seen), lambda entry: entry[0]):
        yield list({entry[1]: entry for entry in entries}.values())


def _unlike_names(seen: Iterable[Named]) -> tuple[Named, Named] | None:
    for own in _distinct(entry for entry in seen if entry[1].dimensions):
        if functools.reduce(Note.union, (note for _, note, _ in own)).dimensions is None:
            pairs = (pair for pair in itertools.combinations(own, 2) if pair[0][1].union(pair[1][1]).dimensions is None)
            return next(pairs, (own[0], own[-1]))
    return None


def _unlike_groups(seen: Iterable[Named]) -> str | None:
    """A rotation of another width is converted as it is read. Where it is met after that, it is too late."""
    for own in _distinct(entry for entry in seen if entry[1].groups):
        for (field, note, source), (_, other, other_source) in itertools.combinations(own, 2):
            aligned, reordered = other.aligned_to(note).groups or (), other.reordered_to(note).groups or ()
            is_as_wide = sum(len(group.dimensions) for group in aligned) == sum(len(g.dimensions) for g in reordered)
            if found := _groups.conflict(note.groups, aligned if is_as_wide else reordered):
                remedy = "Give each source dimensions of its own with `SetField`, in a recipe."
                if found[0].rotation != found[1].rotation and found[0].kind == found[1].kind:
                    remedy = "Bring them to one form with `ConvertRotations`."
                elif found[0].angle_scale != found[1].angle_scale and found[0].kind == found[1].kind:
                    scales = " and ".join(f"{own.angle_scale:g}" for own in found)
                    remedy = f"Their angles are scaled by {scales}. Bring each to radians with `SetField`."
                return (
                    f"{field} has the group {found[0]} in {source or 'some episodes'}, and {found[1]} in "
                    f"{other_source or 'others'}, so its numbers cannot be joined. {remedy} To join them all the same, "
                    f"remove the groups with `SetGroups({field + '='!r})`."
                )
    return None


def may_contradict(seen: Sequence[Named]) -> bool:
    return bool(_unlike_names(seen) or _unlike_groups(seen))


def refuse(seen: Iterable[Named]) -> None:
    if found := _unlike_names(seen := list(seen)):
        (field, note, source), (_, other, other_source) = found
        names, others = note.dimensions or (), other.dimensions or ()
        raise UsageError(
            f"{field} has {_listed(names)} in {source or 'some episodes'}, and {_listed(others)} in "
            f"{other_source or 'others'}, so its numbers cannot be joined. If each position means the same in both, "
            f"say so with `SetNames({field!r}, {','.join(names) if len(names) == len(others) else ''!r})`. Otherwise "
            "give each source steps of its own, in a recipe."
        )
    if cause := _unlike_groups(seen):
        raise UsageError(cause)


def reorderings(seen: Iterable[Named], target: Legend) -> Iterator[str]:
    """One remark for all fields and sources that are brought into one order, or to one form of rotation."""
    changes: dict[tuple[str, str], list[Named]] = {}
    for entry in _sorted(seen):
        if entry[1].order_in(wanted := target.note(entry[0])):
            changes.setdefault(("dimensions", f"reordered to {_listed(wanted.dimensions or ())}"), []).append(entry)
        for form in sorted(set(entry[1].forms_in(wanted).values())):
            changes.setdefault(("rotations", f"converted to {form}"), []).append(entry)
    for (what, change), entries in changes.items():
        fields, _, sources = (list(dict.fromkeys(own)) for own in zip(*entries))
        yield f"The {what} of {' and '.join(fields)} in {_some(sources)} are {change}."


def _some(sources: Sequence[str]) -> str:
    more = len(sources) - _LISTED_SOURCES
    return ", ".join(source or "some episodes" for source in sources[:_LISTED_SOURCES]) + f" and {more:,} more" * (
        more > 0
    )


def _listed(names: Names) -> str:
    return f"[{', '.join(names[:_LISTED_NAMES])}{', ...' * (len(names) > _LISTED_NAMES)}]"
