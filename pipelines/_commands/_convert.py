"""The `convert` command."""

import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from beam_envlog._formats._manifest import read_manifest
from beam_envlog._read._plan import Plan, make_plan
from beam_envlog._system import _files
from beam_envlog._write import _folder
from beam_envlog.errors import UsageError
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _summary
from beam_envlog.pipelines._runners import _cluster, _local

_COMPANIONS = {  # a flag that does nothing without one of the others
    "gamma": ("returns_to_go", "transitions"),
    "normalize_fields": ("normalize",),
    "normalize_method": ("normalize",),
    "stack_fields": ("stack_frames",),
    "stack_axis": ("stack_frames",),
    "stride": ("window",),
    "pad": ("window",),
    "jpeg_quality": ("images",),
    "image_fields": ("images", "resize"),
}
_SPANNING = ("returns_to_go", "stack_frames", "transitions", "window")
_COSTLY = ("maps", "resize", "images", "window", "stack_frames")  # even on little data


def _check_flags(flags: SimpleNamespace) -> None:
    def given(name: str) -> bool:
        return getattr(flags, name) is not None and getattr(flags, name) is not False

    for name, needed in _COMPANIONS.items():
        if given(name) and not any(map(given, needed)):
            others = " or ".join(f"--{other}" for other in needed)
            raise UsageError(f"--{name} does nothing without {others}.".replace("_", "-"))
    spanning = [name for name in _SPANNING if given(name)] + ["preset"] * (flags.preset == "rllib")
    if flags.max_episode_steps and spanning:
        flag = f"--{spanning[0].replace('_', '-')}"
        _console.warn(f"{flag} sees each piece of --max-episode-steps alone, and makes nothing that spans a cut.")
    wanted = {"vla": "tfrecord", "rllib": "parquet"}.get(flags.preset)
    flags.format = flags.format or wanted or "parquet"
    if wanted not in (None, flags.format):
        raise UsageError(f"--preset {flags.preset} writes {wanted}, not {flags.format}. Leave --format out.")
    if flags.format != "tfrecord" and (flags.name or flags.dataset_version):
        raise UsageError("--name and --dataset-version are for TFDS. Add --format tfrecord.")


def convert(flags: SimpleNamespace, beam_options: Sequence[str], started: float) -> None:
    _check_flags(flags)
    output = _files.locate(flags.output)
    locations = [output, *map(_files.locate, flags.sources)]
    cluster = _cluster.choose(beam_options, locations)
    plan = make_plan(flags.sources)
    indices = plan.select(flags.episodes)
    _folder.check_overlap(output, plan.folders)
    is_plain = not any(getattr(flags, name) for name in _COSTLY)
    workers = None if cluster else _local.choose_workers(plan, indices, flags.max_episode_steps, is_plain)
    workers = flags.workers or workers
    if flags.dry_run:
        _dry_run(flags, plan, workers, cluster)
        return

    sink = None
    try:
        if cluster:
            source, operations, sink = _prepare(flags, plan, workers)
            with cluster.pipeline() as pipeline:
                _build(pipeline, source, operations, sink)
                result = cluster.run(pipeline)
        else:
            assert workers
            with _local.LocalRun(workers, may_fork=not any(map(_files.is_remote, locations))) as run:
                source, operations, sink = _prepare(flags, plan, workers)
                pipeline = run.pipeline(beam_options)
                _build(pipeline, source, operations, sink)
                result = run.run(pipeline, len(indices))
    except BaseException:
        if sink is not None and not (cluster and cluster.may_be_running):
            _folder.abandon(sink._job)
        raise
    manifest = read_manifest(output)
    for warning in manifest["warnings"]:
        _console.warn(warning)
    _summary.summarize(manifest, output, time.perf_counter() - started, result, None if cluster else workers)


def _prepare(flags: SimpleNamespace, plan: Plan, workers: int | None) -> tuple[Any, list[Any], Any]:
    """Makes the transforms, and checks all that can be checked before any work."""
    _local.import_beam()
    from beam_envlog.pipelines._commands import _preview, _recipe

    operations = [*_recipe.make_filters(flags), *_recipe.make_conversions(flags)]
    source, sink = _recipe.make_source(flags, plan, workers), _recipe.make_sink(flags)
    _folder.check(sink._job, flags.overwrite)
    _preview.check_names(plan, source._indices, source._options, operations)
    return source, operations, sink


def _build(pipeline: Any, source: Any, operations: list[Any], sink: Any) -> None:
    from beam_envlog.pipelines._commands import _recipe

    _recipe.chain(pipeline, source, operations) | sink


def _dry_run(flags: SimpleNamespace, plan: Plan, workers: int | None, cluster: _cluster.Cluster | None) -> None:
    source, operations, sink = _prepare(flags, plan, workers)
    from beam_envlog.pipelines._commands import _inspect, _preview

    indices, counted = source._indices, _console.counted
    decoded = _console.size(plan.decoded_bytes(indices.start, indices.stop))
    sharding = ", ".join(f"{key} {value}" for key, value in sink._job.sharding.as_json().items() if value)
    amounts = f"{counted(len(indices), 'episode')} from {counted(len(plan.sources), 'source')}"
    _console.say(f"Read      {amounts}, about {decoded} decoded")
    ranges = ", ".join(f"{part.start}:{part.stop}" for part in source._ranges()[:16])
    _console.say(f"Ranges    {ranges or 'none'}{', ...' * (len(source._ranges()) > 16)}")
    _console.say(f"Workers   {cluster.runner if cluster else f'{workers} on this machine'}")
    for operation in operations:
        _console.say(f"Apply     {operation._description}")
    _console.say(f"Write     {flags.format} to {_files.shown(sink._job.output)}{f' ({sharding})' * bool(sharding)}")
    survey, complete = _preview.survey_output(plan, indices, source._options, operations)
    _console.say()
    _inspect.show_types(survey.types)
    if not complete:
        _console.say("The types are from a sample. The conversion takes them from every episode.")
