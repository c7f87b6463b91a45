"""What a manifest keeps for appending: the roster of each part, and what was read of each source."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats import _manifest, _upgrading
from beam_envlog._formats._abilities import settled_episodes
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._range import Span
from beam_envlog._formats._writer import Place
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._passes._tally import DAMAGED, Outcome, Tally
from beam_envlog._system import _files
from beam_envlog._write._job import Receipt
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog.errors import DamageError

NOT_READ = -1
_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH = 32 << 20, 100


class Known(NamedTuple):
    """A unit as it was when it was last read.

    Attributes:
        files: The size, time and digest of each, by its name within the unit.
        episodes: For each its fingerprint and a hash of its id. After them come those that have left the unit, with 0
            for the id. It is None if no fingerprints were taken.
        pending: By row, the origin and the outcome of each episode that was damaged or still being recorded.
        origins: While a job runs, the origin under which it reads each row.
    """

    location: str
    files: Mapping[str, Sequence[Any]]
    sample: str
    episodes: Array | None = None
    pending: Mapping[int, tuple[int, Outcome]] = {}
    origins: Array | None = None

    def to_json(self) -> list[Any]:
        table = None if self.episodes is None else base64.b64encode(self.episodes.astype("<u8").tobytes()).decode()
        return [*self[:3], table, [[row, *entry] for row, entry in self.pending.items()]]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "Known":
        location, files, sample, table, pending = stored
        episodes = None if table is None else np.frombuffer(base64.b64decode(table), "<u8").reshape(-1, 2)
        return cls(location, files, sample, episodes, {row: (origin, outcome) for row, origin, outcome in pending})


def completed(units: Sequence[Known], tally: Tally) -> list[Known]:
    """With what the job has found. Work that it took over may have come without fingerprints."""
    starts = sorted(tally.fingerprints)
    values = np.concatenate([np.zeros(0, np.uint64), *map(tally.fingerprints.__getitem__, starts)])
    read = np.concatenate([np.zeros(0, np.int64), *(s + np.arange(len(tally.fingerprints[s])) for s in starts)])
    outcomes = tally.outcomes | {episode.episode_index: DAMAGED for episode in tally.damaged}
    undecided, found = np.array(sorted(outcomes), np.int64), []
    for unit in units:
        if unit.origins is not None and unit.episodes is not None:
            rows = np.flatnonzero(unit.origins != NOT_READ)
            origins = unit.origins[rows]
            places, episodes = read.searchsorted(origins), unit.episodes.copy()
            if (places < len(read)).all() and np.array_equal(read[places], origins):
                episodes[rows, 0] = values[places]
                marks = np.isin(origins, undecided) if len(undecided) else np.zeros(len(rows), bool)
                pairs = zip(rows[marks].tolist(), origins[marks].tolist())
                pending = {**unit.pending, **{row: (origin, outcomes[origin]) for row, origin in pairs}}
                unit = unit._replace(episodes=episodes, pending=pending)
            else:
                unit = unit._replace(episodes=None)
        found.append(unit._replace(origins=None))
    return found


class Seen(NamedTuple):
    """A segment as it was when it was last read."""

    source: str
    location: str
    size: int  # The size and the digest are those of its first stamp.
    digest: str
    stored_bytes: int
    episodes: int
    first_open: int  # This is the origin of its first episode that could still change.
    outcomes: list[Outcome]  # These say what became of that episode and the later ones.

    @classmethod
    def of(cls, source: str, span: Span) -> "Seen":
        segment, settled = span.segment, settled_episodes(span.segment)
        size, digest = (segment.stamps[0].size, segment.stamps[0].digest) if segment.stamps else (0, "")
        counts = segment.stored_bytes, segment.num_episodes, span.first_index + settled
        outcomes: list[Outcome] = [""] * (segment.num_episodes - settled)
        return cls(_files.shown(source), _files.shown(segment.location), size, digest, *counts, outcomes)


class Ledger(NamedTuple):
    parts: list[Receipt]
    seen: list[Seen]
    next_origin: int
    counts: list[Any]  # These are the totals of the warnings that count something.
    fillers: list[int]  # It counts the episodes that end in an action, and those that end in filler.
    read_dimensions: Mapping[str, Sequence[str]] | None = None  # The sources' vectors were read in this order.
    known: Sequence[Known] = ()


def encode(blueprints: Sequence[Blueprint], paths: Sequence[Mapping[str, str]], schema: Schema, rest: Ledger) -> str:
    parts = [
        [*blueprint.part[:4], own, blueprint.part.summary, base64.b64encode(blueprint.roster).decode()]
        for blueprint, own in zip(blueprints, paths)
    ]
    described = rest._asdict() | {"parts": parts, "structure": _manifest.structure_of(schema, exact=True)}
    described["known"] = [unit.to_json() for unit in rest.known]
    return base64.b64encode(zlib.compress(json.dumps(described).encode())).decode()


def _inflated(output: str, packed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(packed, max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * len(packed)))
    if not inflater.eof:
        raise DamageError(
            f"{_files.shown(_files.join(output, _manifest.MANIFEST))}: its ledger is cut short, or unpacks to over "
            f"{_MOST_GROWTH} times its size. Restore it from a copy."
        )
    return content


def decode(output: str, manifest: Mapping[str, Any]) -> Ledger:
    described = _upgrading.upgraded_ledger(
        json.loads(_inflated(output, base64.b64decode(manifest["ledger"]))), manifest
    )
    schema = _manifest.schema_of(manifest, described.pop("structure"))
    stored = {f["path"]: StoredFile(_files.join(output, f["path"]), f["size"], f["sha256"]) for f in manifest["files"]}
    parts = []
    for place, episodes, steps, size, paths, summary, roster in described["parts"]:
        files = {key: stored[path] for key, path in paths.items()}
        counts = episodes, steps, size, sum(file.size for file in files.values())
        parts.append(Receipt(place[0], schema, files, None, base64.b64decode(roster), *counts, Place(*place), summary))
    seen = [Seen(*entry) for entry in described["seen"]]
    described["known"] = list(map(Known.from_json, described["known"]))
    described["parts"], described["seen"] = [part for part in parts if part.episodes], seen
    return Ledger(**described)
