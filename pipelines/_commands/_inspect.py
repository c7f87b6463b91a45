"""The `inspect` command. It does not import Beam."""

import json
import shlex
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from beam_envlog._analysis import _inspection
from beam_envlog._model._schema import Schema
from beam_envlog._recipe._recipe import Given, Recipe
from beam_envlog._system.stores._store import Revision
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._commands import _summary
from beam_envlog.pipelines._console import counted, say, size

_LISTED_LOGS, _LISTED_RUNS, _LISTED_IDS = 3, 20, 3
_LONGEST_METADATA = 400
_JSON_HINT = " (all of it with --json)"


def inspect(flags: SimpleNamespace, given: Mapping[str, Given]) -> None:
    found = _inspection.inspect(Recipe.of_flags(flags.sources, given).whole_plan(), flags.all, flags.from_split)
    for warning in found["warnings"]:
        _console.warn(warning)
    if flags.json:
        _console.print_json(found)
        return
    kinds = " and ".join(
        sorted({", ".join(filter(None, [source["format"], source["version"]])) for source in found["sources"]})
    )
    steps = "steps not counted" if found["steps"] is None else counted(found["steps"], "step")
    if found["shards"] or "recordings" not in found:  # Without a clock, recordings have topics and no episodes.
        say(f"{counted(found['episodes'], 'episode')}, {steps}")
        say(
            f"{counted(len(found['sources']), 'source')} ({kinds}) with {counted(found['shards'], 'shard')}: "
            f"{size(found['stored_bytes'])} stored, about {size(found['decoded_bytes'])} decoded"
        )
    pinned = (Revision(own["commit"], own["revision"]) for own in found["sources"] if "commit" in own)
    if revisions := list(dict.fromkeys(map(str, pinned))):
        say(f"Revision: {', '.join(revisions)}")
    for moved in dict.fromkeys(filter(None, (source.get("moved") for source in found["sources"]))):
        say(f"As read: {moved}")
    if found["endings"]:
        say("Endings: " + ", ".join(f"{count:,} {ending}" for ending, count in sorted(found["endings"].items())))
        say("Final steps: " + ", ".join(f"{count:,} {kind}" for kind, count in sorted(found["final_steps"].items())))
    if found["splits"]:
        say("Splits: " + ", ".join(f"{count:,} in {name}" for name, count in found["splits"].items()))
    for key, value in found["dataset"].items():
        say(f"{key.replace('_', ' ').capitalize()}: {_shortened(str(value))}")
    if found.get("first_rows_only"):
        say("Endings and types are from the first seconds of some episodes. Use --all to read every one.")
    elif found["scanned_episodes"] < found["episodes"]:
        say(f"Endings and types are from {counted(found['scanned_episodes'], 'episode')}. Use --all to read every one.")
    if found["fields"]:
        say()
        _show_fields(found["fields"] | found["episode_metadata"])
    if found["always_none"]:
        say(f"None throughout, and left out: {', '.join(found['always_none'])}")
    if found["spec_mismatches"]:
        say()
        say("The specs disagree with the data. Conversions follow the data.")
        rows = ([row["field"], row["spec"] or "absent", row["data"] or "absent"] for row in found["spec_mismatches"])
        _console.table(["field", "spec", "data"], rows)
    for source in [source for source in found["sources"] if source.get("history")][:_LISTED_LOGS]:
        say()
        history = source["history"]
        say(f"History of {source['path']}{', in full with --json' * (len(history) > _LISTED_RUNS)}:")
        for entry in history[-_LISTED_RUNS:]:
            changes = "; ".join(_summary.changes_in(entry, _LISTED_IDS))
            say(f"  {entry['time'][:16].replace('T', ' ')} UTC, {counted(entry['episodes'], 'episode')}: {changes}")
    for log in [log for log in found["logs"] if log["metadata"]][:_LISTED_LOGS]:
        say()
        say(f"Metadata of {log['path']}: {_shortened(json.dumps(log['metadata'], ensure_ascii=False))}")
    for overview in found.get("recordings", ()):
        say()
        _show_topics(overview)
        say()
        _show_command(flags.sources, overview["flags"])


def _show_topics(overview: Mapping[str, Any]) -> None:
    def figure(value: float | None, unit: str) -> str:
        return "" if value is None else f"{value:,.{0 if abs(value) >= 1000 else 3 if unit == 's' else 1}f} {unit}"

    say(f"Topics of {counted(overview['recordings'], 'recording')}, {overview['seconds']:,.1f} seconds in all:")
    rows = (
        [
            own["topic"],
            own["type"],
            f"{own['count']:,}",
            figure(own["rate"], "Hz"),
            figure(own["longest_gap"], "s"),
            figure(own["stamp_to_arrival"], "s"),
        ]
        for own in overview["topics"]
    )
    _console.table(["topic", "type", "count", "rate", "longest gap", "stamp to arrival"], rows, right=range(2, 6))
    if sampled := overview["sampled_seconds"]:
        say(f"Rates, gaps and stamps are from a sample of {sampled:,.1f} seconds. Use --all to read every message.")
    if astray := overview["stamps_astray"]:
        say(f"Time: arrival, as the stamps of {', '.join(astray)} are unset, frozen, ahead of it or over a second old.")
    elif overview["time"] == "stamps":
        others = ", ".join(overview["without_stamps"])
        say(f"Time: the headers' stamps{f', and arrival for {others}' * bool(others)}.")
    else:
        say("Time: arrival, as the chosen topics have no stamps.")


def _show_command(sources: Sequence[str], flags: Sequence[tuple[str, str]]) -> None:
    say("To convert, check which topic is which field, and edit this:")
    names = (f"./{name}" if name.startswith("-") else name for name in map(str, sources))
    lines = [shlex.join(["beam-envlog", "convert", *names, "-o", "out"])]
    lines += (f"  {shlex.join([f'{flag}={own}'] if own.startswith('-') else [flag, own])}" for flag, own in flags)
    for number, line in enumerate(lines, 1):
        say(f"  {line}" + " \\" * (number < len(lines)))


def _shortened(text: str, hint: str = _JSON_HINT) -> str:
    return text if len(text) <= _LONGEST_METADATA else f"{text[:_LONGEST_METADATA]}...{hint}"


def show_schema(schema: Schema, roles: Mapping[str, str]) -> None:
    """For a command that has no `--json`."""
    steps = _inspection.describe_fields(schema.steps, schema.legend, roles=roles)
    _show_fields(steps | _inspection.describe_fields(schema.metadata, schema.legend, ("metadata",)), hint="")


def _remarks(field: dict[str, Any]) -> str:
    names = [f"{key} {', '.join(field[key])}" for key in ("labels", "groups", "dimensions") if key in field]
    remarks = ["nullable" if field["nullable"] else "", field.get("encoding"), *names, field.get("description")]
    return "; ".join(filter(None, remarks))


def _show_fields(fields: dict[str, dict[str, Any]], hint: str = _JSON_HINT) -> None:
    rows = (
        [
            name,
            field["dtype"],
            f"[{', '.join(str('?' if length is None else length) for length in field['shape'])}]",
            field.get("role", ""),
            _shortened(_remarks(field), hint),
        ]
        for name, field in fields.items()
    )
    _console.table(["field", "type", "shape", "role", ""], rows)
