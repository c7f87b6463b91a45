"""Refuses a job that would give a wrong result: before the work where it can, and otherwise before publishing."""

import dataclasses
import itertools
from collections.abc import Sequence

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._model import _tree
from beam_envlog._model._block import all_groups
from beam_envlog._passes import _dimensions, _lists, _names, _preview
from beam_envlog._passes._dimensions import Named
from beam_envlog._passes._job_input import JobInput
from beam_envlog._passes._loop import blaming, uncounted
from beam_envlog._passes._tally import READING, Tally
from beam_envlog.errors import UsageError
from beam_envlog.operations._listed import ByListedIds
from beam_envlog.operations._step import Step


def checked(job_input: JobInput, is_append: bool = False) -> JobInput:
    """The job, with notes of what the check could not settle. `after_pass` settles that."""
    options = checked_fields(job_input.episodes, job_input.options)
    return with_steps_checked(dataclasses.replace(job_input, options=options), is_append)


def with_steps_checked(job_input: JobInput, is_append: bool = False) -> JobInput:
    episodes, options = job_input.episodes, job_input.options
    steps = with_names_checked(episodes, options, job_input.steps)
    job_input = _lists.checked(dataclasses.replace(job_input, steps=steps), is_append)
    _preview.try_steps(episodes, options, steps)
    return job_input


def refuse_unlike_names(job_input: JobInput, earlier: Sequence[Named] = ()) -> None:
    """For a job that joins its sources, and these. Only the vectors that are left after its steps count."""
    if earlier or _dimensions.contradiction(_dimensions.of_legends(job_input.legends())):
        schemas = _preview.schemas_by_source(job_input.episodes, job_input.options, job_input.steps)
        legends = ((name, own.without_idle_notes().legend) for name, own in schemas)
        _dimensions.refuse([*earlier, *_dimensions.of_legends(legends)])


def after_users_transforms(step: Step, job_inputs: Sequence[JobInput]) -> Step:
    """What those give cannot be foreseen, so the step is told to look for all that it needs."""
    step = dataclasses.replace(step, unconfirmed=_names.needed_by(step))
    return _lists.with_sightings_in(step, job_inputs) if isinstance(step, ByListedIds) else step


def after_pass(tally: Tally, fields: Sequence[str] | None, steps: Sequence[Step], is_append: bool = False) -> None:
    """`tally` is that of all episodes, or in an append of the new ones, which need not have every name."""
    _dimensions.refuse(_dimensions.of_tally(tally))
    if fields and not is_append:
        _refuse_unseen(_names.Reading(tuple(fields)), frozenset(fields), tally.seen_names.get(READING))
    for position, step in enumerate(steps):
        with blaming(step):
            if isinstance(step, ByListedIds) and (sightings := tally.sightings.get(position)):
                step.refuse_shared_ids(sightings)
                if step.sighted is not None and not is_append:
                    step.refuse_unknown_ids(sightings | step.sighted)
            if not is_append:
                _refuse_unseen(step, step.unconfirmed, tally.seen_names.get(position))


def _refuse_unseen(step: Step, wanted: frozenset[str], seen: set[str] | None) -> None:
    """`seen` is None if no episode has reached the step."""
    for name in sorted(wanted - seen) if seen is not None else ():
        _names.refuse(step, name, seen or set(), is_certain=True)


def checked_fields(episodes: EpisodeRange, options: ReadOptions) -> ReadOptions:
    reading = _names.Reading(options.fields or ())
    if not options.fields or not _search(episodes, options, [reading], [0])[0]:
        return options
    # Only a look at all fields can suggest the right name.
    (step,) = with_names_checked(episodes, dataclasses.replace(options, fields=None), [reading])
    return dataclasses.replace(options, unconfirmed=step.unconfirmed)


def with_names_checked(
    episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step], first: int = 0
) -> tuple[Step, ...]:
    """Of the steps from `first` on. What follows the user's own code is not tried, and is left for the job to find."""
    tried = list(itertools.takewhile(lambda step: not step.runs_user_code, steps))
    missing = {n: _names.needed_by(steps[n]) for n in range(max(first, len(tried)), len(steps))}
    for only in dict.fromkeys(step.only for step in tried[first:]):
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
        dataclasses.replace(step, unconfirmed=missing[n]) if missing.get(n) else step for n, step in enumerate(steps)
    )


def _search(
    episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step], positions: Sequence[int]
) -> tuple[dict[int, frozenset[str]], dict[int, set[str]], bool]:
    """Reads until every name has been seen. Returns by position those that were not and those that were.

    The third value says whether every episode was looked at.
    """
    missing = {n: names for n in positions if (names := _names.needed_by(steps[n]) - _declared(episodes, steps, n))}
    seen: dict[int, set[str]] = {}
    sample, is_complete = _preview.sample_blocks(episodes, options, _preview.SEARCH_BYTES)
    if any(step.is_costly for step in steps[: max(missing, default=0)]):
        sample = _preview.with_first_rows_first(sample)
    with _preview.quietly():
        while missing and (first := next(sample, None)):
            blocks, last = [first], max(missing)
            for position, step in enumerate(steps[: last + 1]):
                for block in blocks if position in missing else ():
                    _names.look_for(missing[position], block, step, seen.setdefault(position, set()))
                if position < last and not step.only_filters:
                    try:
                        blocks = uncounted([step], blocks, episodes.listing_of(first))
                    except UsageError:  # The job may never get this far with these episodes.
                        break
            missing = {n: rest for n, names in missing.items() if (rest := names - seen.get(n, set()))}
        return missing, seen, is_complete
    return missing, seen, False


def _declared(episodes: EpisodeRange, steps: Sequence[Step], position: int) -> set[str]:
    """A camera that is only to be dropped need not have its files, so its source's word is taken for it."""
    if not steps[position].removed_fields:
        return set()
    firsts = (part.spans[0].segment for part in episodes.by_listing())
    paths = (path[:depth] for own in firsts for path in own.declared_cameras() for depth in range(1, len(path) + 1))
    touched = [name for step in steps[:position] for name in step.names]
    return {name for name in map(_tree.name_of, paths) if not _tree.overlaps(name, touched)}


def _is_made_later(
    episodes: EpisodeRange, options: ReadOptions, steps: Sequence[Step], position: int, name: str
) -> bool:
    later = [step for step in steps[position + 1 :] if not step.is_implied and not step.only_filters]
    seen: set[str] = set()
    try:
        examples = _preview.examples(episodes, options, [*steps[:position], *later]) if later else []
    except UsageError:
        return False
    for block in all_groups(examples):
        _names.look_for({name}, block, steps[position], seen)
    return name in seen
