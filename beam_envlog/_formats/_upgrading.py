"""All that is known of how earlier releases stored data. Other modules know only today's form.

A manifest is upgraded in memory as it is read. For a new format version, raise `FORMAT_VERSION` in `_manifest.py`,
and add an entry to the end of `_UPGRADES`. What an old dataset never stored cannot be put into its manifest, so the
functions further down make up for that where it is needed.
"""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._segment_reading import read_episodes
from beam_envlog._model import _facts, _identity
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._episode_keys import PREFIX
from beam_envlog._model._legend import Legend
from beam_envlog.operations._operation import is_digest

Json = dict[str, Any]
JOURNAL = "journal.json"  # A job of format 1 had this list of its files in place of an intent.
NOT_STORED = "not stored"  # With this as a manifest's `final_step`, the reader asks `final_step_of`.
_MOST_FINAL_ROWS = 64


def _manifest_of_format_1(manifest: Json) -> Json:
    """It does not show how its dataset was made, so that can be neither replayed nor appended to."""
    lacks_final_step = manifest.get("format") == "parquet" and manifest.get("rows") == "rlds"
    return manifest | {
        "final_step": NOT_STORED if lacks_final_step else None,
        **dict.fromkeys(("recipe", "terms", "ledger")),
        "meaning": {},
    }


def _manifest_of_format_2(manifest: Json) -> Json:
    """Its first releases lacked these entries."""
    return {"remarks": [], "edited": []} | manifest


def _ledger_of_format_2(ledger: Json, manifest: Mapping[str, Any]) -> Json:
    """Its first releases knew sources only by `seen`, and had one rate for all episodes."""
    rate = Legend.from_json(manifest["rows"], manifest["meaning"]).fps or 0.0

    def with_rates(keys: str, episodes: int) -> str:
        (inflater := zlib.decompressobj()).decompress(packed := base64.b64decode(keys))
        rates = b"" if inflater.unused_data else zlib.compress(np.full(episodes, rate, "<f8").tobytes())
        return base64.b64encode(packed + rates).decode()

    parts = [[place, count, *rest, with_rates(keys, count)] for place, count, *rest, keys in ledger["parts"]]
    return {"read_dimensions": None, "known": []} | ledger | {"parts": parts}


def _functions_of_format_2(manifest: Json) -> Json:
    """It called a user's function by its whole path, also in the titles of operations."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # These entries are free to annotate.
        names = [own["function"]["function"] for own in manifest["recipe"]["steps"] if own["step"] == "MapEpisodes"]
        if paths := sorted((name for name in names if os.path.dirname(name)), key=len, reverse=True):
            text = json.dumps({key: manifest[key] for key in ("recipe", "filters", "options")})
            for path, start in itertools.product(paths, ('"function": "', '"map ')):
                whole, short = (start + json.dumps(name)[1:-1] for name in (path, os.path.basename(path)))
                text = text.replace(whole, short)
            return manifest | dict(json.loads(text))
    return manifest


def _splits_of_format_2(manifest: Json) -> Json:
    """It drew splits by the id."""
    with contextlib.suppress(KeyError, TypeError):
        if (recipe := manifest["recipe"])["write"]["splits"]:
            return manifest | {"recipe": recipe | {"write": {"split_by": "id"} | recipe["write"]}}
    return manifest


def _sources_of_format_2(ledger: Json, manifest: Mapping[str, Any]) -> Json:
    """It has no record of episodes. `appending/_upgrading.py` makes one of what it has of each dataset and shard."""
    units: dict[str, list[Any]] = {
        own[0]: [own[0], *own[:2], {}, own[3], [row for row, *_ in own[4]]] for own in ledger["known"]
    }
    for source, location, _, digest, stored_bytes, episodes, _, outcomes in ledger["seen"]:
        place = location if location in units else source
        unit = units.setdefault(place, [source, place, {}, {}, None, []])
        unit[0], unit[3][location.removeprefix(place)] = source, [digest, stored_bytes, episodes, len(outcomes)]
    rest = {name: value for name, value in ledger.items() if name not in ("seen", "known")}
    return rest | {"record": None, "earlier_sources": list(units.values())}


class _Upgrade(NamedTuple):
    """One change of form. It gets what the upgrades before it have made."""

    last_version: int  # It is for this format version, and all earlier ones.
    manifest: Callable[[Json], Json]
    ledger: Callable[[Json, Mapping[str, Any]], Json] = lambda ledger, manifest: ledger
    unchecked: tuple[str, ...] = ()  # Today's checksum covers these entries, and theirs did not.


_UPGRADES = [
    _Upgrade(1, _manifest_of_format_1, unchecked=("meaning", "ledger")),
    _Upgrade(2, _manifest_of_format_2, _ledger_of_format_2),
    _Upgrade(2, _functions_of_format_2),
    _Upgrade(2, lambda manifest: {"history": []} | manifest, _sources_of_format_2),
    _Upgrade(2, _splits_of_format_2),
]


def _due(manifest: Mapping[str, Any]) -> list[_Upgrade]:
    return [own for own in _UPGRADES if manifest.get("format_version") in range(1, own.last_version + 1)]


def upgraded(stored: Json) -> Json:
    """A manifest in today's form. Its `format_version` and `checksum` stay as stored, so it is never written back."""
    manifest = stored
    for upgrade in _due(stored):
        manifest = upgrade.manifest(manifest)
    return manifest


def upgraded_ledger(ledger: Json, manifest: Mapping[str, Any]) -> Json:
    """A ledger can be large, so it is unpacked and upgraded only for an append. The manifest is upgraded already."""
    for upgrade in _due(manifest):
        ledger = upgrade.ledger(ledger, manifest)
    return ledger


def upgraded_intent(intent: Json) -> Json:
    """The first releases of format 2 set nothing aside. The manifest in it is published as it is."""
    return {"asides": {}} | intent


def unchecked_entries(stored: Mapping[str, Any]) -> set[str]:
    return {key for upgrade in _due(stored) for key in upgrade.unchecked}


def first_steps_of(ids: Sequence[str]) -> list[int]:
    """For rows of format 1, which marked a piece only by the end of its id."""
    ends = (id.rpartition("#")[1:] for id in ids)
    return [
        int(end) if mark and end.isascii() and end.isdigit() and len(end) < 16 else _facts.WHOLE for mark, end in ends
    ]


def keys_of_pieces(ids: Sequence[str], sources: Iterable[str], first_steps: Iterable[int]) -> Array:
    """Before format 3 no key was stored. A whole episode gets none here, and so one of its numbers as it is read.

    The pieces of an episode must share theirs, and may lie in any file, so they get one of their id and source.
    """
    hashes = _identity.hash_names([f"{source}\0{id}" for id, source in zip(ids, sources)], "key").tolist()
    keys = ("" if first == _facts.WHOLE else f"{PREFIX}{own:016x}" for own, first in zip(hashes, first_steps))
    return np.fromiter(keys, object, len(ids))


def final_step_of(parts: Sequence[Segment]) -> str:
    """For Parquet of format 1. It is filler only if every final row that is looked at is blank."""
    options = ReadOptions(("action",), skip_damaged=True)
    for part in [part for part in parts if part.num_episodes][:: max(1, len(parts) // 4)]:
        for block in read_episodes(part, 0, min(part.num_episodes, _MOST_FINAL_ROWS), 0, options):
            if isinstance(block, Block):
                ends = block.last_rows[_facts.flag_at(block.columns, "is_last", block.last_rows)]
                if not _facts.blank_rows(block.columns, ends).all():
                    return "action"
    return "filler"


def as_known_to(old: Json, new: Json) -> Json:
    """The new recipe without the states of its functions, if the old one is of the first releases of format 2."""
    if any(is_digest(value) and "state" in value for operation in old["steps"] for value in operation.values()):
        return new

    def shortened(argument: Any) -> Any:
        return {key: value for key, value in argument.items() if key != "state"} if is_digest(argument) else argument

    return new | {"steps": [{name: shortened(value) for name, value in own.items()} for own in new["steps"]]}


def terms_as_stored(terms: Json, manifest: Mapping[str, Any]) -> Json:
    """The terms of a job, as the release that wrote this manifest had them. Format 2 did not say what it split by."""
    if not _due(manifest) or (write := terms["recipe"]["write"]).get("split_by") != "id":
        return terms
    return terms | {"recipe": terms["recipe"] | {"write": {name: write[name] for name in write if name != "split_by"}}}


def early_digest(terms: Json, manifest: Mapping[str, Any]) -> str:
    """The `terms` that this manifest would have, had the first releases of format 2 done a job of these terms."""
    recipe = as_known_to(manifest.get("recipe") or terms["recipe"], terms["recipe"])
    listed = [recipe | {"read": recipe["read"] | {"skip_damaged": None}}, terms["sources"], terms["picks"]]
    return hashlib.sha256(json.dumps(listed, sort_keys=True).encode()).hexdigest()
