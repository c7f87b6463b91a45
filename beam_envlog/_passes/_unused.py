"""Finds the fields that need not be read, as no operation and no result depends on them."""

from collections.abc import Collection, Sequence, Set
from dataclasses import replace

from beam_envlog._formats._abilities import declared_cameras
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _tree
from beam_envlog._model._legend import ACTION_FIELDS, FLAGS, METADATA, RECORDED_TIME, TIMESTAMP
from beam_envlog.operations._converting._fields import DropFields
from beam_envlog.operations._operation import ANY_IMAGE, ANY_ROTATION, THE_ACTION, THE_STATE, Operation

# Operations and facts depend on these without naming them.
_ALWAYS_NEEDED = (*FLAGS, *ACTION_FIELDS, TIMESTAMP, RECORDED_TIME, METADATA)


def without_unused(options: ReadOptions, operations: Sequence[Operation], listed_as: Set[str]) -> ReadOptions:
    """Only parts of the observation are left unread, as totals, endings and filler follow from the other fields."""
    needed: list[str] = []
    unused: list[str] = []
    for operation in (own for own in operations if own.applies_to(listed_as)):
        unused += [
            name
            for name in (operation.fields if isinstance(operation, DropFields) else ())
            if name.startswith("observation/")
            and not _tree.overlaps(name, needed)
            and name not in operation.unconfirmed
        ]
        if operation.uses.anything or THE_STATE in operation.uses.names:
            break
        needed += operation.uses.names
    return replace(options, unused=(*options.unused, *unused)) if unused else options


def only_for(
    wanted: Collection[str], operations: Sequence[Operation]
) -> tuple[tuple[str, ...] | None, list[Operation]]:
    """The fields to read and the operations to apply, for a result that has only these fields. None stands for all."""
    needed, kept = {*wanted, *_ALWAYS_NEEDED}, list[Operation]()
    for position in reversed(range(len(operations))):
        if (operation := operations[position].narrowed(needed)) is None:
            continue
        if operation.uses.anything or {ANY_IMAGE, THE_STATE} & set(operation.uses.names):
            return None, [*operations[: position + 1], *kept]
        needed.update(set(operation.uses.names) - {ANY_ROTATION, THE_ACTION})
        kept.insert(0, operation)
    return tuple(sorted(needed)), kept


def least_for(
    wanted: Collection[str], episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation]
) -> tuple[ReadOptions, Sequence[Operation]]:
    """How to get the same episodes and rows with the least work, if only these fields will be looked at.

    Only declared cameras are left unread, and not even those where damage in them would leave an episode out.
    """
    fields, needed = only_for(wanted, operations)
    if fields is None or options.skip_damaged or any(operation.unconfirmed for operation in operations):
        return options, operations
    cameras = {
        _tree.name_of(path) for part in episodes.by_listing() for path in declared_cameras(part.spans[0].segment)
    }
    unused = sorted(name for name in cameras if not _tree.overlaps(name, fields))
    return replace(options, unused=tuple(unused)), needed
