"""The sink's last stage: accounts for every episode, and publishes the files with their manifest."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from beam_envlog._formats._format import Output, StoredFile, Types
from beam_envlog._formats._manifest import FORMAT_VERSION, checksum
from beam_envlog._model import _tree, _types
from beam_envlog._system import _files
from beam_envlog._version import __version__
from beam_envlog._write import _folder
from beam_envlog._write._job import Inflow, Job, Tally
from beam_envlog._write._layout import Shard
from beam_envlog.errors import DataWarning, Error


def publish(job: Job, shards: Iterable[Shard], tallies: Iterable[Tally], inflow: Inflow) -> None:
    if _folder.is_published(job):  # a replayed bundle
        _folder.abandon(job)
        return
    ordered = sorted(shards, key=lambda shard: (shard.split, shard.number))
    types, splits = ordered[0].types, _splits(ordered)
    staged: dict[str, StoredFile] = {}
    files = []
    for table in job.format.tables:
        for shard in ordered:
            path = job.format.file_name(table, shard.split, shard.number, shard.count)
            staged[path] = shard.files[table]
            counts = {"episodes": shard.episodes, "steps": shard.steps, "decoded_bytes": shard.decoded_bytes}
            files.append(_entry(path, staged[path]) | {"table": table, "split": shard.split} | counts)
    manifest = {
        "format_version": FORMAT_VERSION,
        "written_by": f"beam_envlog {__version__}",
        "format": job.format.name,
        "job": job.id,
        **_account(ordered, list(tallies), inflow),
        "steps": sum(shard.steps for shard in ordered),
        "splits": splits,
        "rows": types.rows,
        "options": (inflow.options or {}) | job.sharding.as_json(),
        "warnings": [*inflow.warnings, *_warnings(job, types, splits, inflow)],
        "files": files,
        "structure": {"steps": _types.to_json(types.steps), "metadata": _types.to_json(types.metadata)},
        "logs": list(inflow.logs),
    }
    for path, content in job.format.describe(types, manifest).items():
        output = Output(job.new_staged_name())
        output.write(content)
        staged[path] = output.finish()
        files.append(_entry(path, staged[path]))
    _folder.publish(job, staged, manifest | {"checksum": checksum(manifest)})
    for warning in manifest["warnings"][len(inflow.warnings) :]:
        warnings.warn(warning, DataWarning, stacklevel=1)


def _entry(path: str, file: StoredFile) -> dict[str, Any]:
    return {"path": path, "size": file.size, "sha256": file.sha256}


def _splits(shards: Sequence[Shard]) -> dict[str, dict[str, int]]:
    splits: dict[str, dict[str, int]] = {}
    for shard in shards:
        totals = splits.setdefault(shard.split, {"episodes": 0, "steps": 0, "files": shard.count})
        totals["episodes"] += shard.episodes
        totals["steps"] += shard.steps
    return splits


def _account(shards: Sequence[Shard], tallies: Sequence[Tally], inflow: Inflow) -> dict[str, Any]:
    """Counts are of source episodes: one that was cut is written if any piece of it is."""
    written = shards[0].source_episodes
    damaged = sorted(episode for tally in tallies for episode in tally.damaged)
    dropped = {name: sum(tally.dropped for tally in tallies if tally.name == name) for name in inflow.filters}
    read = max(inflow.episodes or 0, written + len(damaged))
    filtered = read - written - len(damaged)
    if inflow.accounted and inflow.episodes != written + len(damaged) + sum(dropped.values()):
        raise Error(
            f"{inflow.episodes} episodes were read, but {written} arrived, {sum(dropped.values())} were filtered and "
            f"{len(damaged)} were damaged. Nothing was published. Run the job again, and report this if it repeats."
        )
    if filtered > sum(dropped.values()):
        dropped["other transforms"] = filtered - sum(dropped.values())
    return {
        "episodes": {"read": read, "written": written, "filtered": filtered, "damaged": len(damaged)},
        "filters": [{"name": name, "dropped": count} for name, count in dropped.items()],
        "damaged": [{"index": index, "id": name, "cause": cause} for index, name, cause in damaged],
    }


def json_warnings(types: Types) -> Iterator[str]:
    for prefix, type_ in (((), types.steps), (("metadata",), types.metadata)):
        for path, leaf in _types.leaf_types(type_, prefix):
            if leaf.kind == "json":
                held = " and ".join(sorted(leaf.seen))
                yield f"{_tree.name_of(path)} holds {held} values, which fit no column type. It is kept as JSON."


def _warnings(job: Job, types: Types, splits: dict[str, dict[str, int]], inflow: Inflow) -> Iterator[str]:
    if not any(split["episodes"] for split in splits.values()):
        yield f"{_files.shown(job.output)}: there were no episodes to write, so the dataset is empty."
        return
    yield from json_warnings(types)
    for name in (job.sharding.splits or {}).keys() - splits.keys():
        yield f"No episode fell into the split {name}, so it has no files."
    for name, split in splits.items():
        if split["files"] < (job.sharding.num_shards or 0):
            yield f"The split {name} has too few episodes for {job.sharding.num_shards} files. Each got its own."
