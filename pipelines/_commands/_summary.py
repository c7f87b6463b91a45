"""What a conversion says when it is done: counts, speed, and where the time went."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from beam_envlog._formats._manifest import schema_of
from beam_envlog._system import _files, _machine
from beam_envlog._system._meter import PHASES
from beam_envlog.operations._converting._fields import FlattenField
from beam_envlog.operations._operation import Operation
from beam_envlog.pipelines._console import counted, say, size, warn
from beam_envlog.pipelines._flag_names import with_flags

_LISTED_CAUSES, _LISTED_IDS = 5, 10
_SHORT_RUN_SECONDS = 30  # Below this, nothing is worth tuning.


def summarize(
    manifest: dict[str, Any],
    operations: Sequence[Operation],
    output: str,
    seconds: float,
    result: Any,
    local_workers: int | None,
    guessed: str,
) -> None:
    counts, unit = (
        manifest["episodes"],
        {"rlds": "step", "logged": "step", "windows": "window"}.get(manifest["rows"], "transition"),
    )
    for cause in list(dict.fromkeys(episode["cause"] for episode in manifest["damaged"]))[:_LISTED_CAUSES]:
        warn(f"Skipped: {cause}")
    say(
        f"Read {counted(counts['read'], 'episode')}: {counts['written']:,} written, "
        f"{counts['filtered']:,} filtered, {counts['damaged']:,} damaged."
    )
    for line in _drops(manifest["filters"], operations):
        say(f"  {line}")
    stored = size(sum(file["size"] for file in manifest["files"]))
    say(
        f"Wrote {counted(manifest['steps'], unit)} ({stored}) to {_files.shown(output)} in {seconds:.1f} s, "
        f"{manifest['steps'] / seconds:,.0f} {unit}s/s."
    )
    for name, split in manifest["splits"].items():
        say(f"  {name}: {counted(split['episodes'], 'episode')} in {counted(split['files'], 'file')}")
    for remark in manifest["remarks"]:
        say(f"Note: {with_flags(remark)}")
    if guessed:
        say(f"Final steps: {guessed}. If that is wrong, use --final-step.")
    for field in (own.field for own in operations if isinstance(own, FlattenField)):
        if dimensions := schema_of(manifest).legend.note(field).dimensions:
            say(f"The dimensions of {field} are: {', '.join(dimensions)}.")
    spent = _seconds_by_phase(result)
    if total := sum(spent.values()):
        say("Time: " + ", ".join(f"{phase} {spent[phase] / total:.0%}" for phase in PHASES) + ".")
        if seconds >= _SHORT_RUN_SECONDS:
            say(advice(spent, local_workers, _machine.usable_cores()))


def tell_changes(manifest: dict[str, Any], num_new: int) -> None:
    """For an append, before the summary of the whole dataset."""
    changes = [
        text for entry in manifest["history"][-1:] if entry["job"] == manifest["job"] for text in changes_in(entry)
    ]
    say(f"Appended what was new, {counted(num_new, 'episode')}.")
    for text in changes:
        say(f"  {text}")
    say("In all:")


def changes_in(entry: Mapping[str, Any], most_ids: int = _LISTED_IDS) -> list[str]:
    """For an entry of a manifest's history."""
    return [described(name, change, most_ids) for name, change in entry.items() if isinstance(change, dict)]


def described(name: str, change: Mapping[str, Any], most_ids: int = _LISTED_IDS) -> str:
    ids = change["ids"][:most_ids]
    listed = f": {', '.join(ids)}{', ...' * (change['count'] > len(ids))}" if ids else ""
    return f"{change['count']:,} {name}{listed}"


def _drops(entries: Sequence[dict[str, Any]], operations: Sequence[Operation]) -> Iterator[str]:
    """A line for each operation that dropped anything. An operation that several sources have of their own gets one."""
    descriptions = {operation.title: operation.description for operation in operations if operation.only}
    groups: dict[object, list[dict[str, Any]]] = {}
    for place, entry in enumerate(entries):
        if entry["dropped"] or entry.get("rows"):
            groups.setdefault(descriptions.get(entry["name"], place), []).append(entry)
    for shared, own in groups.items():
        episodes, rows = (sum(entry.get(key, 0) for entry in own) for key in ("dropped", "rows"))
        amounts = (
            [counted(rows, "row"), *[counted(episodes, "episode")] * bool(episodes)] if rows else [f"{episodes:,}"]
        )
        name = own[0]["name"] if len(own) == 1 else f"{shared}, in {len(own)} sources"
        yield f"{' and '.join(amounts)} dropped by: {name}"


def _seconds_by_phase(result: Any) -> dict[str, float]:
    if isinstance(result, Counter):  # Neither Dask nor a job without Beam has metrics.
        return {phase: result[f"{phase}_us"] / 1e6 for phase in PHASES}
    from apache_beam.metrics import MetricsFilter

    from beam_envlog.transforms._metrics import NAMESPACE

    spent = dict.fromkeys(PHASES, 0.0)
    with contextlib.suppress(Exception):  # The dataset is whole, even if a runner has no metrics to give.
        for counter in result.metrics().query(MetricsFilter().with_namespace(NAMESPACE))["counters"]:
            if (phase := counter.key.metric.name.removesuffix("_us")) in spent:
                spent[phase] += counter.result / 1e6
    return spent


def advice(spent: dict[str, float], local_workers: int | None, cores: int) -> str:
    if local_workers and local_workers < cores:
        more = f"--workers {cores} would use every core"
    else:
        more = "more cores or a cluster would help" if local_workers else "more workers would help"
    return {
        "reading": "Reading leads: run nearer to the data, or copy it to a faster disk.",
        "decoding": f"Decoding leads: {more}, as would a filter on the index or metadata, which skips it.",
        "transforms": f"Transforms lead: {more}, as would filtering first or --fields.",
        "encoding": f"Encoding leads: {more}, as would fewer --fields or smaller images.",
        "writing": "Writing leads: write to a faster disk, or nearer to the workers.",
    }[max(spent, key=spent.__getitem__)]
