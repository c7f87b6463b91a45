"""Finds the fields that need not be read, as no step and no result depends on them."""

from collections.abc import Collection, Sequence, Set
from dataclasses import replace

from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _tree
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS, METADATA, RECORDED_TIME, TIMESTAMP
from beam_envlog.operations._step import ANY_IMAGE, Step

# Steps and facts depend on these without naming them.
_ALWAYS_NEEDED = (*FLAGS, *ACTION_FIELDS, TIMESTAMP, RECORDED_TIME, METADATA)


def without_unused(options: ReadOptions, steps: Sequence[Step], listed_as: Set[str]) -> ReadOptions:
    """Only parts of the observation are left unread, as totals, endings and filler follow from the other fields."""
    needed: list[str] = []
    unused: list[str] = []
    for step in (own for own in steps if own.applies_to(listed_as)):
        unused += [
            name
            for name in step.removed_fields
            if name.startswith("observation/") and not _tree.overlaps(name, needed) and name not in step.unconfirmed
        ]
        if not step.reads_only_its_names:
            break
        needed += step.names
    return replace(options, unused=tuple(unused)) if unused else options


def only_for(wanted: Collection[str], steps: Sequence[Step]) -> tuple[tuple[str, ...] | None, list[Step]]:
    """The fields to read and the steps to apply, for a result that has only these fields. None stands for all."""
    needed, kept = {*wanted, *_ALWAYS_NEEDED}, list[Step]()
    for position in reversed(range(len(steps))):
        if (step := steps[position].narrowed(needed)) is None:
            continue
        if not step.reads_only_its_names or ANY_IMAGE in step.names:
            return None, [*steps[: position + 1], *kept]
        needed.update(step.names)
        kept.insert(0, step)
    return tuple(sorted(needed)), kept
