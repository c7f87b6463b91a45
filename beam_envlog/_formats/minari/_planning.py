"""Finds Minari datasets, and plans their reading. The HDF5 file is the truth, and metadata.json only claims."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats import _edits, _manifest
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats._shared import _hdf5, _hdf5_metadata
from beam_envlog._formats._shared._hdf5 import Names
from beam_envlog._formats._shared._hdf5_metadata import Allowance
from beam_envlog._formats._writer import DATA
from beam_envlog._formats.minari import _mapping
from beam_envlog._formats.minari._mapping import DATA_FILE, GROUPS, INFOS, METADATA_FILE, POSITION, SHORT
from beam_envlog._formats.minari._reading import EpisodeGroups, group_of, metadata_of, path_of
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._formats.parquet._sidecar import Sidecar
from beam_envlog._model import _columns, _images, _tree
from beam_envlog._model._legend import ACTION_FIELDS, Legend, Note
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, UsageError

_EPISODE = re.compile(r"episode_(0|[1-9]\d{0,17})")
_MOST_HASHED_BYTES = 512 << 20  # Hashing this much takes about a second.
_SEGMENT_EPISODES = 8192
_TEXTS = ("description", "license", "citation")
_JPEG_START = b"\xff\xd8\xff"
Sample = Sequence[Mapping[Names, Any]]  # It has the datasets of some episodes.
_COUNTED_EPISODES = 512  # The steps of more are counted only by `verify`, or where an episode may be lost.
_MOST_LOST = 100_000


class MinariReader(Reader):
    own_files = re.compile(rf"(data/)?({METADATA_FILE}|{DATA_FILE})")

    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        dataset = _files.parent(folder) if _files.basename(folder) == "data" else folder
        if DATA_FILE in files:
            return [Found(dataset, folder)] if METADATA_FILE in files or _has_episodes(folder, files) else []
        if METADATA_FILE not in files or dataset == folder:
            return []
        if b'"minari_version"' in (content := _files.read(_files.join(folder, METADATA_FILE))):
            if b'"hdf5"' in content:
                raise DamageError(f"{_files.shown(_files.join(folder, DATA_FILE))}: missing. Download it again.")
            raise UsageError(
                f"{_files.shown(dataset)}: this Minari dataset is in Arrow storage, and only HDF5 is read. "
                "Save it again in Minari with data_format='hdf5'."
            )
        return []

    def plan(self, found: Found, planning: Planning) -> Source:
        if not found.manifest:
            return _plan_folder(found.location, found.detail, None, None, planning)
        schema = _manifest.schema_of(found.manifest)
        segments, present = list[Segment](), _files.list_files(found.location)
        entries = [file for file in found.manifest["files"] if file.get("table") == DATA]
        described = [file for file in found.manifest["files"] if file["path"].endswith(f"data/{METADATA_FILE}")]
        edited = _edited_description(found.location, described, present)
        for key in _TEXTS if edited else ():
            schema = schema._replace(legend=schema.legend.with_value(key, str(edited.get(key) or "") or None))
        is_small = sum(entry["size"] for entry in entries) <= _MOST_HASHED_BYTES
        for entry, sidecar in zip(entries, _sidecar.listed(found.location, found.manifest, planning.id), strict=True):
            location = _files.join(found.location, entry["path"])
            if entry["path"] not in present:
                segments.append(
                    LostSegment.of(location, entry["episodes"], entry["split"], "missing. Restore it from a copy")
                )
            elif _has_changed(found.location, entry, present, is_small):
                raise DamageError(
                    f"{_files.shown(location)}: it has changed since it was written, by an edit or by damage. Restore "
                    "it from a copy. To read it as it is, without the ids and names that we kept, name its folder."
                )
            else:
                segments += _plan_folder(found.location, _files.parent(location), schema, sidecar, planning).segments
        return Source(
            found.location,
            segments,
            schema.legend,
            "filler",
            edited or None,
            version=_mapping.VERSION,
            is_edited=bool(edited),
        )


def _edited_description(
    folder: str, listed: Sequence[Mapping[str, Any]], present: Mapping[str, FileInfo]
) -> dict[str, Any]:
    """What metadata.json says, if another program has changed that. It then overrules the manifest."""
    changed = _edits.changed_files(folder, [file for file in listed if file["path"] in present], present)
    return _description(_files.join(folder, changed[0])) if changed else {}


def _description(location: str) -> dict[str, Any]:
    if not isinstance(stated := _manifest.read_json(location), dict):
        raise DamageError(f"{_files.shown(location)}: it holds no entries. Restore it, or delete it.")
    return stated


def _has_changed(folder: str, entry: Mapping[str, Any], present: Mapping[str, FileInfo], is_small: bool) -> bool:
    """HDF5 has no checksum of plain values, so only the manifest's shows a flipped bit, or an edit in place."""
    is_remote, size = _files.store_of(folder).requests_are_slow, present[entry["path"]].size
    if is_small and not is_remote:
        return bool(size != entry["size"] or _files.sha256(_files.join(folder, entry["path"]), size) != entry["sha256"])
    return bool(_edits.changed_files(folder, [entry], present, is_quick=is_remote and not is_small))


def _has_episodes(folder: str, files: Mapping[str, FileInfo]) -> bool:
    """Before 0.5, Minari kept its metadata in the file's attributes."""
    own = {DATA_FILE: files[DATA_FILE]}
    return bool(_hdf5.files_with(folder, own, lambda root: any(map(_EPISODE.fullmatch, _hdf5.names_in(root)))))


def _plan_folder(
    dataset: str, folder: str, schema: Schema | None, sidecar: Sidecar | None, planning: Planning
) -> Source:
    location, described = _files.join(folder, DATA_FILE), _files.join(folder, METADATA_FILE)
    has_description = _files.kind(described) is not None
    stamp, stated = Stamp.of(location, _files.entry(location)), _description(described) if has_description else {}
    with _hdf5.opened(stamp) as root:
        allowance, names = Allowance(stamp, planning), _hdf5.names_in(root)
        numbers = sorted(int(match[1]) for name in names if (match := _EPISODE.fullmatch(name)))
        rest, strays = _hdf5_metadata.beside_episodes(
            root, lambda path: len(path) == 1 and bool(_EPISODE.fullmatch(path[0])), allowance
        )
        entries = [((key,), value) for key, value in stated.items()]
        for key, value in _hdf5.attributes(root, allowance.spend).items():
            entries += [] if key in stated and _columns.equal(value, stated[key]) else [((key,), value)]
        metadata = _hdf5_metadata.of_dataset(entries, _hdf5.datasets_among(rest).items(), rest, allowance)
        spend, groups = Allowance(stamp).spend, (group_of(root, n) for n in _hdf5_metadata.sample_of(numbers))
        sample = [_hdf5.datasets_among(_hdf5.nodes(group, spend)) for group in groups]
        size = sum((_hdf5.num_rows(d) or 0) * _hdf5.row_bytes(d) for episode in sample for d in episode.values())
        jpegs, short = _jpegs(sample, metadata), _short_infos(sample)
        if not schema:
            allowance.spend_on_episodes(numbers, lambda number, own: metadata_of(group_of(root, number), short, own))
        claimant = described if has_description else location
        lost = [] if schema else lost_episodes(root, location, numbers, metadata, claimant, planning)
    legend = schema.legend if schema else _legend(metadata, short)
    runs = (numbers[first : first + _SEGMENT_EPISODES] for first in range(0, len(numbers), _SEGMENT_EPISODES))
    segments: list[Segment] = [
        EpisodeGroups(
            location=location,
            stamps=(stamp,),
            num_episodes=len(own),
            stored_bytes=stamp.size * len(own) // len(numbers),
            decoded_bytes=max(size // len(sample), stamp.size // len(numbers)) * len(own),
            split=sidecar.split if sidecar else None,
            source=dataset,
            numbers=range(own[0], own[-1] + 1) if own[-1] - own[0] == len(own) - 1 else own,
            jpegs=jpegs,
            short=short,
            legend=legend,
            steps=schema.steps if schema else None,
            sidecar=sidecar,
        )
        for own in runs
    ]
    if lost:
        cause = (
            f"it has {len(numbers):,} of the {len(numbers) + len(lost):,} episodes that its metadata counts. "
            "Download it again"
        )
        ids = [f"{_files.basename(dataset)}/{number}" for number in lost]
        segments.append(LostSegment.of(location, len(lost), None, cause, ids=ids, source=dataset, legend=legend))
    segments += _hdf5_metadata.misnamed(location, strays, "episode_N", source=dataset, legend=legend)
    return Source(dataset, segments, legend, "filler", metadata, version=str(metadata.get("minari_version", "")))


def _legend(metadata: Mapping[str, Any], short: frozenset[Names]) -> Legend:
    fields = sorted(_tree.name_of(path_of(names)) for names in short)
    texts = {key: str(metadata.get(key) or "") for key in _TEXTS}
    legend = Legend.of(dict.fromkeys(fields, Note(details=SHORT)), **texts)
    return legend.replace(action_fields=(*ACTION_FIELDS, *fields))


def _short_infos(sample: Sample) -> frozenset[Names]:
    """Those that have a row for each action wherever they occur."""
    fits: dict[Names, bool] = {}
    for stored in sample:
        actions = _hdf5.num_rows(stored["terminations",]) if ("terminations",) in stored else None
        for names in (names for names in stored if names[0] == INFOS and actions):
            fits[names] = fits.get(names, True) and _hdf5.num_rows(stored[names]) == actions
    return frozenset(names for names, does in fits.items() if does)


def _jpegs(sample: Sample, metadata: Mapping[str, Any]) -> dict[Names, tuple[int, ...]]:
    """The fields that hold files, with their shapes. Only the space can say whether a grey one has a last axis."""
    declared: dict[Names, tuple[int, ...]] = {}
    for name in ("observation", "action"):
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
            declared.update(_shapes_in(json.loads(metadata[f"{name}_space"]), (GROUPS[name],)))
    found = {}
    for names, node in {names: node for stored in reversed(sample) for names, node in stored.items()}.items():
        if names[0] in GROUPS.values() and _hdf5.num_rows(node) and len(node.shape) == 1 + (node.dtype == np.uint8):
            first = _hdf5.read(node, slice(0, 1))[0]
            if isinstance(first, np.ndarray) and first.dtype == np.uint8 and first.tobytes().startswith(_JPEG_START):
                with contextlib.suppress(DamageError):
                    found[names] = declared.get(names, ())
                    shape = _images.wrap(first.tobytes(), (None, None, None), "uint8").shape
                    found[names] = shape[:2] if shape[2] == 1 and len(found[names]) != 3 else shape
    return {names: shape for names, shape in found.items() if len(shape) > 1}


def _shapes_in(space: Any, names: Names) -> Iterator[tuple[Names, tuple[int, ...]]]:
    if space["type"] == "Box":
        yield names, tuple(space["shape"])
    elif space["type"] in ("Dict", "Tuple"):
        children = space["subspaces"]
        named = children if space["type"] == "Dict" else {f"{POSITION}{n}": own for n, own in enumerate(children)}
        for key, child in named.items():
            yield from _shapes_in(child, (*names, key))


def lost_episodes(
    root: Any, location: str, numbers: Sequence[int], metadata: Mapping[str, Any], claimant: str, planning: Planning
) -> list[int]:
    """The numbers of the episodes that are missing. A count that is merely wrong gets a warning."""

    def flaw(file: str, text: str) -> None:
        planning.notes.append(message := f"{_files.shown(file)}: {text} What is there is read.")
        planning.flaws.append(message)

    episodes, steps = metadata.get("total_episodes"), metadata.get("total_steps")
    # Without a count of the episodes, gaps in their numbers show how many there were.
    expected = episodes if type(episodes) is int else numbers[-1] + 1 if numbers and type(steps) is int else 0
    may_lack = expected > len(numbers)
    is_cheap = len(numbers) <= _COUNTED_EPISODES and not _files.store_of(location).requests_are_slow
    counted = None
    if may_lack or is_cheap or planning.is_thorough:
        lengths, wrong = zip(*(_length(root, number) for number in numbers)) if numbers else ((), ())
        counted = sum(lengths)
        if any(wrong):
            first = numbers[wrong.index(True)]
            flaw(location, f"the id or total_steps of {sum(wrong):,} episodes is wrong, first of episode_{first}.")
    if may_lack and steps != counted:
        absent = itertools.filterfalse(set(numbers).__contains__, itertools.count())
        return list(itertools.islice(absent, min(expected - len(numbers), _MOST_LOST)))
    if episodes != len(numbers):
        flaw(claimant, f"its total_episodes is {episodes}, and there are {len(numbers):,}.")
    if counted is not None and steps != counted:
        flaw(claimant, f"its total_steps is {steps}, and there are {counted:,}.")
    return []


def _length(root: Any, number: int) -> tuple[int, bool]:
    """An episode's actions, and whether its attributes say otherwise."""
    group = group_of(root, number)
    rewards, stated = _hdf5.child(group, "rewards"), _hdf5.library().Group(group).attrs
    length = 0 if rewards is None or _hdf5.is_group(rewards) else _hdf5.num_rows(rewards) or 0
    return length, str(stated.get("total_steps", length)) != str(length) or str(stated.get("id", number)) != str(number)
