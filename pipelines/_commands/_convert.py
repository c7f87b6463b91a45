"""The `convert` command."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis._inspection import Survey
from beam_envlog._formats import _registry
from beam_envlog._formats._manifest import STAGING, read_manifest
from beam_envlog._passes import _preview
from beam_envlog._passes._loop import uncounted
from beam_envlog._passes._plan import Plan
from beam_envlog._recipe import _flags
from beam_envlog._recipe._recipe import Recipe
from beam_envlog._system import _files
from beam_envlog._system._flags import Flag
from beam_envlog._write import _direct, _resuming, _sharding, _stages
from beam_envlog._write._job import Job
from beam_envlog._write._sharding import Sharding
from beam_envlog._write._stages import Prepared
from beam_envlog._write.appending import _history
from beam_envlog._write.folder import _folder
from beam_envlog.errors import UsageError
from beam_envlog.operations._editing._reordering import Reorder
from beam_envlog.operations._picking._scored import only_gives_scores
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _inspect, _summary
from beam_envlog.pipelines._console import counted
from beam_envlog.pipelines._runners import _cluster, _local

_SURVEY_BYTES = 32 << 20
_LISTED_RANGES = 16


def _arguments(declared: Iterable[Flag], flags: SimpleNamespace) -> dict[str, Any]:
    return {name: value for flag in declared for name, value in flag.arguments(getattr(flags, flag.key)).items()}


def _make_job(flags: SimpleNamespace) -> Job:
    output, format_, options = _files.locate(flags.output), flags.format, _arguments(_flags.of_writers(), flags)
    if found := _registry.preset(flags.preset):
        format_, preset = found
        if flags.format not in (None, format_):
            raise UsageError(f"--preset {preset.name} writes {format_}, not {flags.format}. Leave --format out.")
        options |= {"preset": preset.name} if preset.is_writer_option else {}
    writer = _registry.writer(format_ or "parquet", output, **options)
    sharding = Sharding(**_arguments(_sharding.FLAGS, flags))
    return Job(output, writer, sharding, flags.overwrite, flags.resume, flags.append)


def _saver(recipe: Recipe, path: str | None) -> Callable[[], None]:
    """What can go wrong shows now, and the file is written once the job has passed its checks."""
    if path is None:
        return lambda: None
    from beam_envlog._recipe import _saving

    _saving.check_place(location := _files.locate(path))
    content = _saving.as_yaml(recipe, location)

    def save() -> None:
        _files.replace(location, content)
        _console.note(f"Wrote {_files.shown(location)}")

    return save


def convert(recipe: Recipe, recipe_path: str | None, beam_options: Sequence[str], started: float) -> None:
    """`recipe_path` is where to save the recipe."""
    if not (flags := recipe.flags).output:
        cause = f"{recipe.file} does not say where to write" if recipe.file else "Missing option '-o' / '--output'"
        raise UsageError(f"{cause}. Add -o OUT.")
    job, save_recipe = _make_job(flags), _saver(recipe, recipe_path)
    locations = [job.output, *recipe.sources]
    cluster = _cluster.choose(beam_options, locations, recipe.runs_user_code)
    plan = recipe.plan()
    _folder.check_overlap(job.output, plan.folders)
    operation_classes = [
        *(own.operation_class for own in recipe.requests),
        *(type(operation) for operation in job.writer.operations()),
    ]
    is_plain = not plan.has_reader and not any(operation_class.is_costly for operation_class in operation_classes)
    workers = flags.workers or (None if cluster else _local.choose_workers(plan, is_plain))
    slots = None if not cluster else cluster.hashed_slots if flags.dry_run else cluster.slots()
    plan = dataclasses.replace(plan, workers=workers or slots, is_hashed=bool(cluster and cluster.hashed_slots))
    is_detached = bool(cluster and cluster.is_detached)
    job = job.started(is_detached, has_heartbeat=not is_detached)
    if flags.dry_run:
        _dry_run(*_prepare(recipe, job, plan), cluster.runner if cluster else None)
        save_recipe()
        return

    prepared = None
    try:
        with contextlib.ExitStack() as stack:
            # Planning has already loaded a reader, and whatever threads that starts.
            may_fork = not plan.has_reader and all(_files.store_of(own).allows_forking for own in locations)
            is_alone = _local.works_alone(workers, beam_options, may_fork, recipe.runs_user_code)
            if not cluster and not is_alone:  # The workers start before the user's code is loaded.
                assert workers
                run = stack.enter_context(_local.LocalRun(workers, may_fork, recipe.runs_user_code))
            plan, prepared = _prepare(recipe, job, plan)
            save_recipe()
            if prepared.is_done:
                _stages.tidy(prepared.job, prepared.provenance.remembered)
                for remark in prepared.provenance.update.remarks if prepared.provenance.update else ():
                    _console.say(f"Note: {remark}")
                _console.say(f"Nothing to do: {_files.shown(job.output)} has all of these episodes.")
                return
            if cluster:
                cluster.check([plan], prepared.job)
            if not is_detached:
                stack.enter_context(_folder.showing_life(prepared.job))
            count = _episodes_left(prepared)
            if is_alone:
                with _local.working_alone(count) as (advance, result):
                    _direct.run(prepared, plan, advance)
            else:
                pipeline = stack.enter_context(cluster.pipeline()) if cluster else run.pipeline(beam_options)
                _build(pipeline, plan, prepared)
                result = (cluster or run).run(pipeline, count)
    except BaseException as error:
        if prepared and not prepared.is_done and not (cluster and cluster.may_be_running):
            _abandon(prepared, error)
        raise
    if cluster and cluster.template:
        _console.say(f"Wrote the template {cluster.template}. It converts the episodes that are there now, once.")
        return
    manifest = read_manifest(job.output)
    for warning in manifest["warnings"]:
        _console.warn(warning)
    if prepared.job.extends and (update := prepared.provenance.update):
        _summary.tell_changes(manifest, update.num_new)
    seconds = time.perf_counter() - started
    _summary.summarize(
        manifest, plan.operations, job.output, seconds, result, None if cluster else workers, _guesses(plan)
    )


def _prepare(recipe: Recipe, job: Job, plan: Plan) -> tuple[Plan, Prepared]:
    """Makes the operations, and checks all that can be checked before any work."""
    plan = recipe.completed(plan)
    return plan, _stages.prepare(job, plan)


def _episodes_left(prepared: Prepared) -> int:
    count = sum(part.count for part in prepared.ranges)
    if prepared.job.adopted:
        total = prepared.provenance.episodes or 0
        _console.note(f"Resuming: {total - count:,} of {counted(total, 'episode')} are done already.")
    return count


def _build(pipeline: Any, plan: Plan, prepared: Prepared) -> None:
    from beam_envlog.transforms import _passes, _writing

    checked = dataclasses.replace(plan, operations=tuple(prepared.provenance.operations[: len(plan.operations)]))
    _writing.write(pipeline, prepared, _passes.flow_of_job(pipeline, checked))


def _abandon(prepared: Prepared, error: BaseException) -> None:
    staging = _files.shown(_files.join(prepared.job.folder, STAGING))
    try:
        kept = _resuming.abandon(prepared.job)
    except OSError:  # The store may be what failed.
        error.add_note(f"Any finished work is kept. Go on with --resume, or free its space by deleting {staging}.")
        return
    if kept and kept.is_publishing:
        error.add_note("The new dataset is whole, but not yet in place. Run the same command with --resume to finish.")
    elif kept and not isinstance(error, UsageError):
        error.add_note(
            f"Kept the work on {kept.episodes:,} of {counted(prepared.provenance.episodes or 0, 'episode')} "
            f"({_console.size(kept.size)}). Go on with --resume, or free the space by deleting {staging}."
        )


def _guesses(plan: Plan) -> str:
    guessed = sorted({source.final_step or "" for source in plan.sources if source.final_step_is_guessed})
    return " and ".join(guessed)


def _dry_run(plan: Plan, prepared: Prepared, runner: str | None) -> None:
    job, ranges, say = prepared.job, prepared.ranges, _console.say
    sharding = ", ".join(f"{key} {value}" for key, value in job.sharding.as_json().items() if value)
    amounts = f"{counted(sum(part.count for part in ranges), 'episode')} from {counted(len(plan.sources), 'source')}"
    say(f"Read      {amounts}, about {_console.size(sum(part.decoded_bytes for part in ranges))} decoded")
    listed = ", ".join(f"{part.start}:{part.stop}" for part in ranges[:_LISTED_RANGES])
    say(f"Ranges    {listed or 'none'}{', ...' if len(ranges) > _LISTED_RANGES else ''}")
    if job.extends and (update := prepared.provenance.update):
        for name, change in _history.changes_of(update.record, update.changes).items():
            say(f"Change    {_summary.described(name, change)}")
    say(f"Workers   {runner or f'{plan.workers} on this machine'}")
    operations = [
        operation
        for operation in prepared.provenance.operations
        if not operation.is_implied or isinstance(operation, Reorder) or only_gives_scores(operation)
    ]
    for operation in (own for own in operations if not own.is_implied):
        say(f"Apply     {operation.title}")
    say(
        f"Write     {job.writer.format.output_name} to {_files.shown(job.output)}{f' ({sharding})' if sharding else ''}"
    )
    for remark in prepared.provenance.reorderings:
        say(f"Note: {remark}")
    blocks, complete = _preview.sample_blocks(plan.episodes, plan.options, _SURVEY_BYTES)
    survey = Survey()
    with _preview.quietly():
        for block in blocks:
            for result in uncounted(operations, [block], plan.episodes.listing_of(block)):
                survey.add(result)
    say()
    _inspect.show_schema(survey.schema, survey.roles)
    if not complete:
        say("The types are from a sample. The conversion takes them from every episode.")
