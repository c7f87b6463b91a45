"""Adds operations to a plan, and refuses one that would give a wrong result. Every way in goes through here.

`extended` checks what each operation needs when it is added. `checked` tries the whole plan before the work. What those
could not settle without reading everything, `after_pass` settles before any result is published.
"""

import dataclasses
from collections.abc import Sequence

from beam_envlog._formats._abilities import declared_cameras
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _tree
from beam_envlog._model._block import all_groups
from beam_envlog._passes import _depths, _dimensions, _fitting, _lists, _names, _preview
from beam_envlog._passes._dimensions import Named
from beam_envlog._passes._loop import blaming, uncounted
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import READING, Tally
from beam_envlog.errors import UsageError
from beam_envlog.operations._converting._fields import DropFields
from beam_envlog.operations._editing._mapping import before_users_code
from beam_envlog.operations._operation import Filter, Operation
from beam_envlog.operations._picking._listed import ByListedIds
from beam_envlog.operations._picking._scored import only_gives_scores


def with_fields_checked(plan: Plan) -> Plan:
    episodes, options = plan.episodes, plan.options
    reading = _names.Reading(options.fields or ())
    if not options.fields or not _search(episodes, options, [reading], [0])[0]:
        return plan
    # Only a look at all fields can suggest the right name.
    (reading_checked,) = with_names_checked(episodes, dataclasses.replace(options, fields=None), [reading])
    return dataclasses.replace(plan, options=dataclasses.replace(options, unconfirmed=reading_checked.unconfirmed))


def extended(plan: Plan, operations: Sequence[Operation]) -> Plan:
    first, plan = len(plan.operations), _fitting.with_operations(plan, operations)
    return dataclasses.replace(plan, operations=with_names_checked(plan.episodes, plan.options, plan.operations, first))


def checked(plan: Plan) -> Plan:
    plan = _lists.checked(plan)
    _preview.try_operations(plan.episodes, plan.options, plan.operations)
    return plan


def refuse_unlike_names(plan: Plan, earlier: Sequence[Named] = ()) -> None:
    """For a job that joins its sources, and these. Only the vectors that are left after its operations count."""
    if earlier or _dimensions.may_contradict(_dimensions.of_legends(plan.legends())):
        schemas = _preview.schemas_by_source(plan.episodes, plan.options, plan.operations)
        legends = ((name, own.without_idle_notes().legend) for name, own in schemas)
        _dimensions.refuse([*earlier, *_dimensions.of_legends(legends)])


def after_users_transforms(operation: Operation, plans: Sequence[Plan]) -> Operation:
    """What those give cannot be foreseen, so the operation is told to look for all that it needs."""
    operation = _fitting.on_examples(operation, plans)
    operation = operation.replace(unconfirmed=_names.needed_by(operation))
    return _lists.with_sightings_in(operation, plans) if isinstance(operation, ByListedIds) else operation


def after_pass(
    tally: Tally, fields: Sequence[str] | None, operations: Sequence[Operation], is_append: bool = False
) -> None:
    """`tally` is that of all episodes, or in an append of the new ones, which need not have every name."""
    _dimensions.refuse(_dimensions.of_tally(tally))
    _dimensions.refuse_unlike_cameras(tally)
    _depths.refuse_all(tally.depths)
    if fields and not is_append:
        _refuse_unseen(_names.Reading(tuple(fields)), frozenset(fields), tally.seen_names.get(READING))
    for position, operation in enumerate(operations):
        with blaming(operation):
            if isinstance(operation, ByListedIds) and (sightings := tally.sightings.get(position)):
                operation.refuse_shared_ids(sightings)
                if operation.sighted is not None and not is_append:
                    operation.refuse_unknown_ids(sightings | operation.sighted)
            if not is_append:
                _refuse_unseen(operation, operation.unconfirmed, tally.seen_names.get(position))


def _refuse_unseen(operation: Operation, wanted: frozenset[str], seen: set[str] | None) -> None:
    """`seen` is None if no episode has reached the operation."""
    for name in sorted(wanted - seen) if seen is not None else ():
        _names.refuse(operation, name, seen or set(), is_certain=True)


def with_names_checked(
    episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation], first: int = 0
) -> tuple[Operation, ...]:
    """Of the operations from `first` on. What follows the user's own code is not tried, and is left for the job to
    find.
    """
    tried = before_users_code(operations)
    missing = {n: _names.needed_by(operations[n]) for n in range(max(first, len(tried)), len(operations))}
    for only in dict.fromkeys(operation.only for operation in tried[first:]):
        positions = [n for n in range(first, len(tried)) if tried[n].only == only]
        if not (part := episodes.listed_under(only)).count and part is not episodes:
            continue
        unseen, seen, is_certain = _search(part, options, tried, positions)
        missing |= unseen
        for position in sorted(unseen.keys() & seen.keys()):
            for name in sorted(unseen[position]):
                is_made_later = _is_made_later(part, options, tried, position, name)
                with blaming(tried[position]):
                    _names.refuse(tried[position], name, seen[position], is_certain, is_made_later)
    return tuple(
        operation.replace(unconfirmed=missing[n]) if missing.get(n) else operation
        for n, operation in enumerate(operations)
    )


def _search(
    episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation], positions: Sequence[int]
) -> tuple[dict[int, frozenset[str]], dict[int, set[str]], bool]:
    """Reads until every name has been seen. Returns by position those that were not and those that were.

    The third value says whether every episode was looked at.
    """
    missing = {
        n: names for n in positions if (names := _names.needed_by(operations[n]) - _declared(episodes, operations, n))
    }
    seen: dict[int, set[str]] = {}
    sample, is_complete = _preview.sample_blocks(episodes, options, _preview.SEARCH_BYTES)
    if any(operation.is_costly for operation in operations[: max(missing, default=0)]):
        sample = _preview.with_first_rows_first(sample)
    with _preview.quietly():
        while missing and (first := next(sample, None)):
            blocks, last = [first], max(missing)
            for position, operation in enumerate(operations[: last + 1]):
                for block in blocks if position in missing else ():
                    _names.look_for(missing[position], block, operation, seen.setdefault(position, set()))
                if position < last and not isinstance(operation, Filter):
                    try:
                        blocks = uncounted([operation], blocks, episodes.listing_of(first))
                    except UsageError:  # The job may never get this far with these episodes.
                        break
            missing = {n: rest for n, names in missing.items() if (rest := names - seen.get(n, set()))}
        return missing, seen, is_complete
    return missing, seen, False


def _declared(episodes: EpisodeRange, operations: Sequence[Operation], position: int) -> set[str]:
    """A camera that is only to be dropped need not have its files, so its source's word is taken for it."""
    if not isinstance(operations[position], DropFields):
        return set()
    firsts = (part.spans[0].segment for part in episodes.by_listing())
    paths = (path[:depth] for own in firsts for path in declared_cameras(own) for depth in range(1, len(path) + 1))
    touched = [name for operation in operations[:position] for name in operation.uses.names]
    return {name for name in map(_tree.name_of, paths) if not _tree.overlaps(name, touched)}


def _is_made_later(
    episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation], position: int, name: str
) -> bool:
    later = [
        operation
        for operation in operations[position + 1 :]
        if only_gives_scores(operation) or not (operation.is_implied or isinstance(operation, Filter))
    ]
    seen: set[str] = set()
    try:
        examples = _preview.examples(episodes, options, [*operations[:position], *later]) if later else []
    except UsageError:
        return False
    for block in all_groups(examples):
        _names.look_for({name}, block, operations[position], seen)
    return name in seen
