"""What a manifest keeps for appending: the roster of each part, and the record of the source episodes."""

import base64
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from isal import isal_zlib

from beam_envlog._formats import _manifest, _upgrading
from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._writer import Place
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files, _stored_paths
from beam_envlog._write._job import Receipt
from beam_envlog._write._roster import Roster
from beam_envlog._write.layout._layout import Blueprint
from beam_envlog.errors import DamageError

_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH = 32 << 20, 100


class Ledger(NamedTuple):
    parts: list[Receipt]
    next_origin: int
    counts: list[Any]  # These are the totals of the warnings that count something.
    fillers: list[int]  # It counts the episodes that end in an action, and those that end in filler.
    read_dimensions: Mapping[str, Sequence[str]] | None = None  # The sources' vectors were read in this order.
    record: Mapping[str, Any] | None = None  # This is as `Record.to_json` gives it. Format 2 has none.
    earlier_sources: Sequence[Any] = ()  # These are for `_upgrading`, and start with two locations each.
    last_unrecorded: int = -1  # The episodes up to this index were written before there was a record.
    heritage: dict[str, Any] | None = None  # A copy of another output has this, for `_inheriting`.


def encode(
    output: str, blueprints: Sequence[Blueprint], paths: Sequence[Mapping[str, str]], schema: Schema, rest: Ledger
) -> str:
    parts = [
        [*blueprint.part[:4], own, blueprint.part.summary, base64.b64encode(blueprint.roster).decode()]
        for blueprint, own in zip(blueprints, paths)
    ]
    described = rest._asdict() | {"parts": parts, "structure": _manifest.structure_of(schema, exact=True)}
    return _deflated(described | {"earlier_sources": _moved(rest.earlier_sources, _stored_paths.stored, output)})


def with_record(output: str, manifest: Mapping[str, Any], record: Mapping[str, Any], sources: Sequence[Any]) -> str:
    """The ledger of a manifest in today's format, with another record and other earlier sources."""
    described = json.loads(_inflated(output, base64.b64decode(manifest["ledger"])))
    return _deflated(described | {"record": record, "earlier_sources": _moved(sources, _stored_paths.stored, output)})


def with_rosters(
    output: str, manifest: Mapping[str, Any], change: Callable[[Roster], Roster], entries: Mapping[str, Any]
) -> str:
    """The same with changed rosters, and other values for these entries."""
    described = json.loads(_inflated(output, base64.b64decode(manifest["ledger"])))
    for part in (own for own in described["parts"] if own[1]):
        part[-1] = base64.b64encode(change(Roster.unpack(base64.b64decode(part[-1]))).pack()).decode()
    return _deflated(described | entries)


def _moved(sources: Sequence[Any], change: Callable[[str, str], str], output: str) -> list[Any]:
    return [[change(source, output), change(location, output), *rest] for source, location, *rest in sources]


def _deflated(described: Mapping[str, Any]) -> str:
    content = json.dumps(described, separators=(",", ":")).encode()
    packed = isal_zlib.compress(content)
    if len(content) > max(_ALWAYS_ALLOWED_BYTES, _MOST_GROWTH * len(packed)):  # A reader would refuse that.
        deflater = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        packed = deflater.compress(content) + deflater.flush()
    return base64.b64encode(packed).decode()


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
    described["parts"] = parts = [part for part in parts if part.episodes]
    described["earlier_sources"] = _moved(described["earlier_sources"], _stored_paths.restored, output)
    if described["record"] is None:
        described["last_unrecorded"] = last_index(parts)
    return Ledger(**described)


def last_index(parts: Sequence[Receipt]) -> int:
    return max((int(Roster.unpack(part.roster).indices.max()) for part in parts), default=-1)
