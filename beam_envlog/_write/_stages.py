"""The stages of a job, in their order. A runner, or a plain loop, passes the results of each to the next."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._manifest import describe_logs, schema_of
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._writer import RefusesSchemas
from beam_envlog._model import _schema
from beam_envlog._model._block import group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT, WHOLE
from beam_envlog._model._legend import Legend
from beam_envlog._passes import _accounting, _checking, _depths, _dimensions, _lists, _preview, _tally
from beam_envlog._passes._pass import Pass
from beam_envlog._passes._plan import Plan
from beam_envlog._passes._tally import Tally
from beam_envlog._system import _files
from beam_envlog._write import _carrying, _publishing, _recipes, _resuming
from beam_envlog._write._job import Job, Receipt, Staged
from beam_envlog._write._publishing import Provenance
from beam_envlog._write._roster import Roster
from beam_envlog._write._splitting import BY_ID
from beam_envlog._write.appending import _appending, _arrivals, _inheriting, _ledger, _overwriting, _updating
from beam_envlog._write.folder import _folder, _swap, _zip
from beam_envlog._write.layout import _assembly, _layout
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog._write.staging._staging import Stager
from beam_envlog.errors import Error, UsageError
from beam_envlog.operations._operation import Implied, Operation

Progress = Callable[[int], None]
_MOST_NOTES = 100
_LEAST_KEPT_BYTES = 1 << 20  # A smaller part is written again about as quickly as its marker is synced.
_BATCH_BYTES = 8 << 20
_MOST_BATCHED = 64


class Prepared(NamedTuple):
    job: Job
    provenance: Provenance
    ranges: Sequence[EpisodeRange] = ()  # These are still to be read.
    is_done: bool = False  # The output is what the job would make of it.


def with_writers_operations(job: Job, operations: Sequence[Operation]) -> tuple[Operation, ...]:
    asked = [own for own in operations if not own.only]
    of_writer = (Implied(own) if own in asked else own for own in job.writer.operations())
    return (*operations, *job.sharding.operations(), *of_writer)


def _split_as_before(job: Job) -> Job:
    """Earlier releases drew by the id without being asked to, and the commands that made such a dataset still work."""
    if not job.sharding.splits or job.sharding.split_by or job.overwrite or not (job.append or job.resume):
        return job
    recipe = (_folder.Folder(job).dataset(or_none=True) or {}).get("recipe")
    if not recipe or recipe["write"].get("split_by") != BY_ID:
        return job
    return dataclasses.replace(job, sharding=dataclasses.replace(job.sharding, split_by=BY_ID))


def _for_sources(job: Job, plans: Sequence[Plan]) -> Job:
    if not isinstance(job.writer, RefusesSchemas):
        return job
    meaning = functools.reduce(Legend.union, (own.episodes.meaning for own in plans), Legend(rows=""))
    earlier = _folder.Folder(job).dataset() if job.append else None
    schema = schema_of(earlier) if earlier and earlier.get("steps") else None
    return dataclasses.replace(job, writer=job.writer.for_sources(meaning, schema))


def _names_in(job: Job, earlier: dict[str, Any] | None) -> list[_dimensions.Named]:
    return _dimensions.of_legends([(_files.shown(job.output), schema_of(earlier).legend)] if earlier else [])


def _check_sources_fit_together(job: Job, plan: Plan, earlier: dict[str, Any] | None) -> None:
    """Each source may suit the format while their union does not, which would otherwise show only after the work."""
    _checking.refuse_unlike_names(plan, _names_in(job, earlier))
    if isinstance(job.writer, RefusesSchemas) and (earlier or len(plan.sources) > 1):
        schemas = [own for _, own in _preview.schemas_by_source(plan.episodes, plan.options, plan.operations)]
        if schemas:
            old = schema_of(earlier) if earlier and earlier["steps"] else None
            job.writer.check(job.writer.schema_of_all(old, _schema.union_of(schemas)))


def prepare(job: Job, plan: Plan) -> Prepared:
    """Checks the output and decides what is left to do. It writes nothing."""
    with _overwriting.telling_losses(job, plan):
        return _prepare_ours(job, _lists.with_pieces_after_cuts(plan))


def _prepare_ours(job: Job, plan: Plan) -> Prepared:
    job = _for_sources(_split_as_before(job), [plan])
    plan = dataclasses.replace(plan, operations=with_writers_operations(job, plan.operations))
    job, provenance, folder, earlier = _prepare(job, plan.operations, [plan], is_ours=True)
    if job.extends:
        assert earlier
        ledger = _ledger.decode(job.output, earlier)
        plan = _appending.in_earlier_order(plan, ledger.read_dimensions or {})
        due, update = _updating.of_append(job, plan, earlier, ledger, provenance.recipe)
        heritage = _inheriting.heritage(job, plan, ledger.heritage)
    else:
        _overwriting.refuse_shifted_ids(job, plan)
        due, update, heritage = plan, _updating.of_new_dataset(plan), _inheriting.heritage(job, plan, None)
    episodes = due.episodes
    terms = _resuming.terms(job, provenance.recipe, episodes, plan)
    provenance = provenance._replace(
        operations=due.operations,
        episodes=episodes.count,
        update=update,
        next_origin=episodes.stop,
        reorderings=due.reorderings(),
        read_dimensions=plan.common_legend.dimension_names,
        terms=terms,
        heritage=heritage,
    )
    if job.extends and earlier and not update.changes_episodes:
        remembered = _publishing.with_news(job, provenance, earlier) if update.has_news else None
        return Prepared(job, provenance._replace(remembered=remembered), is_done=True)
    if job.resume and earlier and not job.extends and _resuming.has_made(terms, earlier):
        return Prepared(dataclasses.replace(job, extends=earlier["job"]), provenance, is_done=True)
    folder.check()
    if not job.extends:
        provenance = provenance._replace(operations=_checking.checked(plan).operations)
    elif episodes.count:  # The lists have been held against the record.
        _preview.try_operations(episodes, due.options, due.operations)
    _check_sources_fit_together(job, due, earlier if job.extends else None)
    if job.resume and not folder.intents:
        adopted, markers = _resuming.find_work(job, folder, terms)
        job = dataclasses.replace(job, adopted=adopted, kept_markers=markers)
    ranges = plan.ranges(_resuming.remaining(episodes, _resuming.kept_ranges(job)))
    return Prepared(job, provenance, ranges)


def prepare_for_any(job: Job, operations: Sequence[Operation], plans: Sequence[Plan]) -> Prepared:
    """As `prepare`, for episodes that come through the user's own code."""
    if job.resume:
        raise UsageError(
            "`resume=True` needs episodes that come straight from `ReadEpisodes` or `open_episodes`, through this "
            "package's transforms alone. Use `MapEpisodes` in place of beam.Map."
        )
    job = _for_sources(_split_as_before(job), plans)
    job, provenance, folder, _ = _prepare(job, with_writers_operations(job, operations), plans, is_ours=False)
    folder.check()
    return Prepared(
        job,
        provenance._replace(episodes=sum(plan.episodes.count for plan in plans) if plans else None),
    )


def _prepare(
    job: Job, operations: Sequence[Operation], plans: Sequence[Plan], is_ours: bool
) -> tuple[Job, Provenance, _folder.Folder, dict[str, Any] | None]:
    own = plans[0] if is_ours else None
    _folder.check_overlap(job.output, (place for plan in plans for place in plan.folders))
    if job.is_zip:
        read = (span.segment.split or DEFAULT_SPLIT for span in own.episodes.spans) if own else ()
        _zip.require_one_split(job, job.sharding.splits or read)
    recipe, folder, earlier = _recipes.describe(job, operations, own), _folder.Folder(job), None
    folder.refuse_live_jobs()
    job = dataclasses.replace(job, outlived=tuple(folder.other_jobs))
    sources = [_files.shown(root) for plan in plans for root in plan.roots]
    if job.append:
        _appending.check_recipe(operations, own)
        if earlier := folder.dataset():
            job = dataclasses.replace(job, inherited=_inheriting.inherited(job, earlier, plans))
            earlier = {**earlier, **job.inherited}
            _appending.check_dataset(job, earlier, recipe, sources)
            recipe = _recipes.with_steps_of_absent(recipe, earlier["recipe"], sources)
            sources = list(dict.fromkeys([*_appending.sources_of(earlier), *sources]))
            if not folder.intents:
                _appending.check_intact(job, earlier, folder.files)
            job = dataclasses.replace(job, extends=earlier["job"])
            folder = _folder.Folder(job)
    elif job.resume:
        earlier = folder.dataset(or_none=True)
    options: dict[str, Any] = {"sources": sources}
    revisions = _files.revisions(root for plan in plans for root in plan.roots)
    commits = {name: revision.commit for name, revision in revisions.items()}
    if commits := (earlier or {}).get("options", {}).get("commits", {}) | commits:
        options["commits"] = commits
    for plan in plans:
        options |= plan.options.as_json() | {"episodes": [plan.episodes.start, plan.episodes.stop]}
    provenance = Provenance(
        recipe,
        operations,
        is_ours=is_ours,
        logs=[log for plan in plans for log in describe_logs(plan.sources)],
        warnings=[note for plan in plans for note in plan.notes[:_MOST_NOTES]],
        offers=[offer for plan in plans for offer in _carrying.offers(job, plan, is_ours)],
        revisions=[f"{name} was read at {revision}." for name, revision in revisions.items()],
        reorderings=[] if is_ours else [text for own in plans for text in own.reorderings()],
        options=options | {"transforms": [operation.title for operation in operations if not operation.is_implied]},
    )
    return job, provenance, folder, earlier


def _has_been_published(job: Job) -> bool:
    """A runner that loses a worker during the last stage may go through all stages again. That stage is ended first."""
    _swap.roll_forward(job.output, job.staging)
    if not _folder.is_published(job):
        return False
    _folder.release_all(job)
    return True


def begin(job: Job, terms: dict[str, Any] | None) -> None:
    if _has_been_published(job):
        return
    _folder.claim(job)
    if terms and _folder.has_claim(job):
        _resuming.record_terms(job, terms)


def tidy(job: Job, remembered: bytes | None) -> None:
    """All that a job with nothing to do does. `remembered` is a manifest that knows the sources as they are now."""
    if remembered or _folder.Folder(job).other_jobs:
        _folder.claim(job)
        try:
            if remembered:
                _files.write_atomically(job.manifest_location, remembered, job.staging)
        finally:
            _folder.release(job)


def stage(
    job: Job, episodes: EpisodeRange, options: ReadOptions, operations: Sequence[Operation], on_progress: Progress
) -> Staged:
    if not _folder.has_claim(job):
        if _folder.is_published(job):  # No one will take the result of so late a straggler.
            return Staged((), Tally())
        _folder.require_claim(job)
    if done := _resuming.own_range(job, episodes):
        return done
    indices = range(episodes.start, episodes.stop)
    tally, sent = Tally(indices), 0
    reading, stager = Pass(episodes, options, operations, tally, makes_entries=True), Stager(job, tally)
    for block in reading.blocks(on_progress):
        sent += len(block)
        stager.add(block)
    staged = Staged(stager.finish().receipts, reading.finish(), indices)
    if (arrived := sum(receipt.episodes for receipt in staged.receipts)) != sent:
        raise Error(f"{sent} episodes were read, but {arrived} arrived. Nothing was published. Please report this.")
    if _folder.has_claim(job):
        _resuming.keep_range(job, staged)
    elif _folder.is_published(job):
        _folder.release(job)
    return staged


def lay_out(
    job: Job, provenance: Provenance, staged: Iterable[Staged], tallies: Iterable[Tally] = ()
) -> tuple[list[Blueprint], Tally]:
    """Also returns the sum of all tallies."""
    if _has_been_published(job):
        return [], Tally()
    if not provenance.is_ours:
        _folder.claim(job)
    # A replayed bundle has the key of the first attempt, and only one of the two counts.
    unique = {piece.tally.key: piece for piece in (*_resuming.kept_ranges(job), *staged)}
    pieces = sorted(unique.values(), key=lambda piece: piece.indices.start if piece.indices else 0)
    tally = _tally.total([*(piece.tally for piece in pieces), *tallies])
    new = [receipt for piece in pieces for receipt in piece.receipts]
    earlier = _folder.Folder(job).dataset() if job.extends else None
    _checking.after_pass(
        tally, (provenance.options or {}).get("fields"), provenance.operations, is_append=bool(earlier)
    )
    _dimensions.refuse([*_names_in(job, earlier), *_dimensions.of_tally(tally)])
    if earlier and tally.depths:
        _depths.refuse_all(tally.depths, (_files.shown(job.output), schema_of(earlier)))
    ledger = _ledger.decode(job.output, earlier) if earlier else None
    old = ledger.parts if ledger else []
    old_roster, is_repeat = _roster_of(old), np.zeros(sum(receipt.episodes for receipt in new), bool)
    if not (update := provenance.update):
        new_roster = _roster_of(new)
        is_repeat = _arrivals.sift(job, ledger, tally, old_roster, new_roster) if ledger else is_repeat
        _count_arrivals(tally, provenance, new_roster, is_repeat)
        if earlier and not tally.written:
            return [], tally
        return _layout.lay_out(
            job, new, old, np.concatenate([np.zeros(len(old_roster.origins), bool), is_repeat])
        ), tally
    leaving = set(update.left_out.tolist())
    for episode in (own for own in tally.damaged if own.episode_index in leaving):
        raise Error(
            f"{episode.cause} The output has the episode {episode.episode_id}, which had to be read again, and would "
            "lose it. Nothing was published. Restore that file, or undo the change to the lists."
        )
    left_out = np.concatenate([np.isin(old_roster.origins, update.left_out), is_repeat])
    return _layout.lay_out(job, new, old, left_out, update.patches(provenance.operations), update.successors), tally


def _roster_of(receipts: Sequence[Receipt]) -> Roster:
    return Roster.join([Roster.unpack(receipt.roster) for receipt in receipts])


def _count_arrivals(tally: Tally, provenance: Provenance, roster: Roster, is_repeat: Array) -> None:
    """The user's own transforms keep no counts, so those follow from what was read and what has arrived."""
    is_read_known = provenance.episodes is not None
    arrived, repeats = (_count_episodes(roster.take(marks), is_read_known) for marks in (~is_repeat, is_repeat))
    _accounting.with_other_transforms(tally, provenance.episodes and provenance.episodes - repeats, arrived)


def _count_episodes(roster: Roster, copies_count_once: bool) -> int:
    """The pieces of an episode always count once."""
    identities = np.stack([roster.indices, roster.names, roster.copies])
    counts_alone = (roster.first_steps == WHOLE) & (not copies_count_once)
    return int(counts_alone.sum() + np.unique(identities[:, ~counts_alone], axis=1).shape[1])


def batches(blueprints: Iterable[Blueprint]) -> list[list[Blueprint]]:
    """Small neighbours go together, as each would otherwise cost a visit to every spill."""

    def is_small(blueprint: Blueprint) -> bool:
        is_from_spills = blueprint.addresses is not None and not blueprint.addresses.parts
        return is_from_spills and blueprint.part.decoded_bytes < _LEAST_KEPT_BYTES

    found = []
    for are_small, group in itertools.groupby(blueprints, is_small):
        own = list(group)
        sizes = [max(blueprint.part.decoded_bytes, _BATCH_BYTES // _MOST_BATCHED) for blueprint in own]
        found += [own[start:stop] for start, stop in group_by_size(sizes, _BATCH_BYTES if are_small else 0)]
    return found


def assemble(job: Job, batch: list[Blueprint], on_progress: Progress) -> list[Blueprint]:
    if not batch[0].tables or _folder.is_published(job):
        return batch
    if len(batch) == 1 and (kept := _resuming.kept_part(job, batch[0])):
        return [kept]
    sources = _assembly.windows_of(job, batch)
    assembled = [_assembly.assemble(job, *pair, on_progress) for pair in zip(batch, sources)]
    if assembled[0].part.decoded_bytes >= _LEAST_KEPT_BYTES:
        _resuming.keep_part(job, batch[0], assembled[0])
    return assembled
