"""The `inspect` command. It does not import Beam."""

import json
from collections.abc import Sequence
from typing import Any

from beam_envlog._analysis import _inspection
from beam_envlog._formats._format import Types
from beam_envlog._read._plan import make_plan
from beam_envlog.pipelines import _console
from beam_envlog.pipelines._console import counted, say, size

_LISTED_LOGS = 3
_LONGEST_METADATA = 400


def inspect(sources: Sequence[str], as_json: bool, everything: bool) -> None:
    found = _inspection.inspect(make_plan(sources), everything)
    for warning in found["warnings"]:
        _console.warn(warning)
    if as_json:
        _console.print_json(found)
        return
    kinds = " and ".join(sorted({source["format"] for source in found["sources"]}))
    steps = "steps not counted" if found["steps"] is None else counted(found["steps"], "step")
    say(f"{counted(found['episodes'], 'episode')}, {steps}")
    say(
        f"{counted(len(found['sources']), 'source')} ({kinds}) with {counted(found['shards'], 'shard')}: "
        f"{size(found['stored_bytes'])} stored, about {size(found['decoded_bytes'])} decoded"
    )
    if found["endings"]:
        say("Endings: " + ", ".join(f"{count:,} {ending}" for ending, count in sorted(found["endings"].items())))
    if found["scanned_episodes"] < found["episodes"]:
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
    for log in [log for log in found["logs"] if log["metadata"]][:_LISTED_LOGS]:
        text = json.dumps(log["metadata"], ensure_ascii=False)
        say()
        rest = "... (all of it with --json)" * (len(text) > _LONGEST_METADATA)
        say(f"Metadata of {log['path']}: {text[:_LONGEST_METADATA]}{rest}")


def show_types(types: Types) -> None:
    _show_fields(_inspection.describe_fields(types.steps) | _inspection.describe_fields(types.metadata, ("metadata",)))


def _show_fields(fields: dict[str, dict[str, Any]]) -> None:
    rows = (
        [
            name,
            field["dtype"],
            f"[{', '.join(str('?' if length is None else length) for length in field['shape'])}]",
            ", ".join(filter(None, ["nullable" * field["nullable"], field.get("encoding")])),
        ]
        for name, field in fields.items()
    )
    _console.table(["field", "type", "shape", ""], rows)
