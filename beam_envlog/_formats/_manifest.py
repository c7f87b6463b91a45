"""The manifest: written last, it marks a dataset as whole and says what is in it."""

import base64
import dataclasses
import hashlib
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats import _manifest_paths, _upgrading
from beam_envlog._formats._reader import Source
from beam_envlog._formats._segment import Segment
from beam_envlog._model import _types
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import EPISODE_RATES, Legend
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files, _stamps
from beam_envlog._system._stamps import Stamp
from beam_envlog.errors import DamageError, UsageError

MANIFEST = "manifest.json"
SOURCE_OPTIONS = "source_options"  # This key of how a job read lists the options that are only for some sources.
STAGING = ".beam_envlog"
INTENT = "intent.json"  # This file lies in a job's staging folder while it publishes.
FORMAT_VERSION = 3
_REQUIRED = ("format", "episodes", "files", "structure", "rows", "logs")
_SIGNATURE = b'"written_by": "beam_envlog'
# The manifest is the first member of a zip file, and is not compressed, so the file's start shows that it is ours.
_ZIP_HEAD_BYTES, _ZIP_NAME_START = 256, 30
_CHECKED = ("format", "rows", "structure", "features", "files", "meaning", "ledger")


def read_json(location: str) -> Any:
    try:
        return json.loads(_files.read(location))
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{_files.shown(location)}: not valid JSON ({error}). Restore it from a copy.") from None


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def is_named_zip(location: str) -> bool:
    return _files.basename(location).lower().endswith(".zip")


def is_zip(location: str) -> bool:
    """Such a file stands for a dataset's folder wherever a manifest is read."""
    return is_named_zip(location) and _files.kind(location) == "file"


def is_manifest(folder: str) -> bool:
    """Whether the folder's manifest.json is one of ours, whole or not."""
    if is_zip(folder):
        head = _files.read(folder, 0, _ZIP_HEAD_BYTES) if _files.size(folder) > _ZIP_HEAD_BYTES else b""
        return head.startswith(MANIFEST.encode(), _ZIP_NAME_START) and _SIGNATURE in head
    try:
        content = _files.read(_files.join(folder, MANIFEST))
    except (FileNotFoundError, IsADirectoryError):
        return False
    keys = ("format_version", "checksum", *_REQUIRED)
    return _SIGNATURE in content or all(f'"{key}"'.encode() in content for key in keys)


def read_manifest(folder: str) -> dict[str, Any]:
    return opened(read_stored_manifest(folder), folder)


def manifest_json(folder: str) -> Any:
    if not is_zip(folder):
        return read_json(_files.join(folder, MANIFEST))
    try:
        with _stamps.open_file(Stamp.unread(folder, _files.entry(folder))) as file:
            return json.loads(zipfile.ZipFile(file).read(MANIFEST))  # type: ignore[call-overload]
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError) as error:
        raise DamageError(f"{_files.shown(folder)}: it is damaged ({error}). Restore it from a copy.") from None


def read_stored_manifest(folder: str) -> dict[str, Any]:
    """Neither checked nor upgraded, so only its `format` and the paths of its `files` are of use."""
    location = _files.join(folder, MANIFEST)
    manifest = manifest_json(folder)
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise too_new(location, f"format version {version}")
    try:
        whole = all(key in manifest for key in _REQUIRED) and all(is_inside(f["path"]) for f in manifest["files"])
    except (TypeError, KeyError, AttributeError):
        whole = False
    if not whole:
        raise DamageError(f"{_files.shown(location)}: entries are missing or wrong. Restore it from a copy.")
    return dict(manifest)


def too_new(location: str, what: str) -> UsageError:
    return UsageError(f"{_files.shown(location)}: it has {what}, written by a newer release. Upgrade beam_envlog.")


def checksum(manifest: dict[str, Any]) -> str:
    """Covers the entries that decide what a reader returns. The others are free to annotate."""
    unchecked = _upgrading.unchecked_entries(manifest)
    entries = [manifest.get(key) for key in _CHECKED if key not in unchecked]
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def opened(stored: dict[str, Any], folder: str) -> dict[str, Any]:
    """Holds a manifest against its checksum, and gives it in today's form, with locations in place of stored paths."""
    if stored.get("checksum") != checksum(stored):
        name = _files.shown(_files.join(folder, MANIFEST))
        raise DamageError(f"{name}: its files or structure have changed since it was written. Restore it from a copy.")
    return _manifest_paths.restored(_upgrading.upgraded(stored), folder)


def schema_of(manifest: Mapping[str, Any], structure: Mapping[str, Any] | None = None) -> Schema:
    steps, metadata = (_types.from_json((structure or manifest["structure"])[part]) for part in ("steps", "metadata"))
    return Schema(steps, metadata, Legend.from_json(manifest["rows"], manifest["meaning"]))


def structure_of(schema: Schema, exact: bool = False) -> dict[str, Any]:
    return {"steps": _types.to_json(schema.steps, exact), "metadata": _types.to_json(schema.metadata, exact)}


def is_inside(path: str) -> bool:
    """A listed path is read, and deleted on overwriting, so it must not lead out of its folder."""
    return not any(part in ("", ".", "..") or "\\" in part or ":" in part for part in path.split("/"))


def describe_logs(sources: Iterable[Source]) -> list[dict[str, Any]]:
    """The metadata and specs of the logs behind these sources."""
    logs = []
    for source in sources:
        if source.logs is not None:
            logs += source.logs
            continue
        described = source.describe(plain(source.metadata, strict=True))
        logs.append({"path": _files.shown(source.location), **described})
    return logs


def describe_rates(by_split: Mapping[str, Array]) -> dict[str, Any]:
    """For a manifest's `meaning`, from the rates of each split's episodes in their order. 0 stands for none."""
    if len(np.unique(np.concatenate(list(by_split.values())))) < 2:
        return {}
    packed = (zlib.compress(rates.astype("<f8").tobytes()) for rates in by_split.values())
    return {EPISODE_RATES: {split: base64.b64encode(own).decode() for split, own in zip(by_split, packed)}}


def with_rates(segments: Sequence[Segment], manifest: Mapping[str, Any]) -> Sequence[Segment]:
    """Gives each episode its rate, in a dataset whose episodes do not share one."""
    if not (stored := manifest["meaning"].get(EPISODE_RATES)):
        return segments
    counts, done, result = Counter[str](), Counter[str](), []
    for segment in segments:
        counts[segment.split or DEFAULT_SPLIT] += segment.num_episodes
    unpacked = {
        split: zlib.decompressobj().decompress(base64.b64decode(stored[split]), 8 * counts[split]) for split in +counts
    }
    for segment in segments:
        split = segment.split or DEFAULT_SPLIT
        rates = np.frombuffer(unpacked.get(split, b""), "<f8", segment.num_episodes, 8 * done[split])
        result.append(dataclasses.replace(segment, rates=rates))
        done[split] += segment.num_episodes
    return result
