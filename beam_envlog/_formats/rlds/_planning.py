"""Recognises RLDS datasets, and lists their files and the episodes in each."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats import _edits, _manifest
from beam_envlog._formats._abilities import largest_episode_bytes
from beam_envlog._formats._manifest import MANIFEST, is_inside, read_json
from beam_envlog._formats._reader import Found, Planning, Reader, Source
from beam_envlog._formats._segment import LostSegment, ReadOptions, Segment
from beam_envlog._formats._segment_reading import read_episodes
from beam_envlog._formats.rlds import _features, _mapping, _tfrecord
from beam_envlog._formats.rlds._decoding import Example
from beam_envlog._formats.rlds._features import STEPS, Feature
from beam_envlog._formats.rlds._reading import RecordFile
from beam_envlog._formats.rlds._schemes import FACTS_KEY, ForeignScheme, OwnScheme
from beam_envlog._model import _facts, _legend, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._images import LEAST_SIDE, EncodedImage
from beam_envlog._model._legend import Legend, Note
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, UsageError, _MalformedError

FEATURES, DATASET_INFO, METADATA = "features.json", "dataset_info.json", "metadata.json"
FILE_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_RECORD_FILE = re.compile(r"(?P<name>\w+)-(?P<split>[\w-]+)\.tfrecord-\d+(?P<total>-of-\d+)?")
_READ_KEYS = ("splits", "fileFormat", "description", "citation")
_LARGEST_CHECKED_RECORD = 256 << 20
_LEAST_RECORD_BYTES = 16
_MOST_LISTED_BYTES = 256 << 20  # A larger dataset whose manifest lacks the ids is not read just to compare them.
_MOST_LOST_EPISODES = 1 << 20  # Each takes memory and time to be skipped, and none on the disk.
_SAMPLED_FILES, _SAMPLED_EPISODES, _SAMPLED_BYTES = 8, 256, 16 << 20


class RldsReader(Reader):
    own_files = re.compile(r"(features|dataset_info|metadata)\.json|[^/]*\.labels\.txt")

    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        if (MANIFEST in files or DATASET_INFO not in files) and self.remains(folder, files):
            lost = f"its {MANIFEST} is not whole" if MANIFEST in files else f"{MANIFEST} and {DATASET_INFO} are missing"
            raise DamageError(
                f"{_files.shown(folder)}: beam_envlog wrote this dataset, but {lost}. Restore it from a copy, or "
                "convert again with `overwrite=True`."
            )
        return [Found(folder)]

    def remains(self, folder: str, files: Mapping[str, FileInfo]) -> set[str]:
        records = sorted(path for path in filter(_RECORD_FILE.fullmatch, files) if files[path].size)
        try:
            window = _files.Window(_files.join(folder, records[0]), files[records[0]].size, 0)
            Example(_tfrecord.read_record(window, 0, _tfrecord.record_end(window, 0))).items(FACTS_KEY)
        except (IndexError, _MalformedError):
            return set()
        beside = (FEATURES, DATASET_INFO, METADATA)
        return {
            path for path in files if _RECORD_FILE.fullmatch(path) or path in beside or path.endswith(".labels.txt")
        }

    def plan(self, found: Found, planning: Planning) -> Source:
        folder, manifest, present = found.location, found.manifest, _files.list_files(found.location)
        location = _files.join(folder, FEATURES)
        if FEATURES not in present:
            raise DamageError(f"{_files.shown(location)}: missing. Restore it from a copy.")
        try:
            features = _features.from_json(read_json(location))
        except _MalformedError as error:
            raise UsageError(f"{_files.shown(location)}: {error}.") from None
        if not manifest:
            return _plan_foreign(folder, features, present, planning)
        schema = _manifest.schema_of(manifest)
        scheme = OwnScheme(schema, _mapping.from_json(manifest["features"], schema, features))
        listed = [file for file in manifest["files"] if "table" in file]
        changed = set(_edits.changed_files(folder, listed, present, is_quick=True))
        is_small = sum(file["size"] for file in listed) <= _MOST_LISTED_BYTES

        def as_ours(segment: Segment, file: dict[str, Any]) -> Segment:
            if not isinstance(segment, RecordFile):
                return segment
            is_edited = file["path"] in changed and _is_sound(segment)
            return dataclasses.replace(
                segment,
                scheme=dataclasses.replace(scheme, trusts_keys=not is_edited),
                packed_ids=None if is_edited else file.get("ids"),
                may_list_by_reading=is_small,
            )

        segments = list(map(as_ours, _segments(folder, listed, present, scheme, planning), listed))
        return Source(folder, segments, schema.legend, manifest.get("final_step"))


def _is_sound(file: RecordFile) -> bool:
    """Whether a file that has changed passes its own checks, and so was edited and not damaged."""
    window, position = _files.Window(file.location, file.stored_bytes), 0
    with contextlib.suppress(_MalformedError):
        for _ in range(file.num_episodes):
            _tfrecord.read_record(window, position, position := _tfrecord.record_end(window, position))
        return True
    return False


def _segments(
    folder: str,
    listed: list[dict[str, Any]],
    present: Mapping[str, FileInfo],
    scheme: OwnScheme | ForeignScheme,
    planning: Planning,
) -> list[Segment]:
    def plan(file: dict[str, Any]) -> Segment:
        location, count, entry = _files.join(folder, file["path"]), int(file["episodes"]), present.get(file["path"])
        if entry is None or entry.size < count * _LEAST_RECORD_BYTES:
            cause = "missing" if entry is None else f"too small for its {count} episodes"
            return LostSegment.of(
                location, count, file["split"], f"listed but {cause}. Finish the download, or restore it"
            )
        return RecordFile(
            location=location,
            stamps=(Stamp.of(location, entry),),
            num_episodes=count,
            num_steps=file.get("steps"),
            stored_bytes=entry.size,
            decoded_bytes=file.get("decoded_bytes", entry.size),
            split=file["split"],
            source=folder,
            legend=scheme.legend,
            scheme=scheme,
            plan_id=planning.id,
        )

    segments = _files.in_parallel(plan, listed)
    if (lost := sum(own.num_episodes for own in segments if isinstance(own, LostSegment))) > _MOST_LOST_EPISODES:
        raise DamageError(
            f"{_files.shown(folder)}: it lists {lost:,} episodes in files that are missing or too small. Finish the "
            "download, or restore them."
        )
    return segments


def _plan_foreign(folder: str, features: list[Feature], present: Mapping[str, FileInfo], planning: Planning) -> Source:
    name = _files.shown(folder)
    info = read_json(_files.join(folder, DATASET_INFO)) if DATASET_INFO in present else {}
    listed = _listed_files(folder, info, {path: entry.size for path, entry in present.items()})
    scheme = ForeignScheme(tuple(features), _read_legend(folder, features, info, present), name)
    segments = _segments(folder, listed, present, scheme, planning)
    are_blank, are_marked = _look_at_final_rows(segments)
    has_actions = any(feature.key[:2] in ((STEPS, "action"), (STEPS, "reward")) for feature in features)
    guess = "filler" if are_blank and all(are_blank) and has_actions else "action"
    scheme = dataclasses.replace(
        scheme,
        final_step=guess if planning.final_step == "auto" else planning.final_step,
        final_step_is_guessed=planning.final_step == "auto",
        sets_is_last=any(are_marked) or not are_marked,
    )
    if not scheme.sets_is_last:
        planning.notes.append(f"{name}: is_last is never set, so episodes without is_terminal count as truncated.")
    for feature in features:
        if feature.kind == "unknown" and feature.key[0] != STEPS:
            planning.notes.append(
                f"{name}: the metadata {feature.name} of type {feature.encoding} is read as its stored values."
            )
    segments = [dataclasses.replace(file, scheme=scheme) if isinstance(file, RecordFile) else file for file in segments]
    if undeclared := _undeclared_keys(segments, features):
        planning.notes.append(f"{name}: {FEATURES} does not declare {', '.join(undeclared)}, which is left out.")
    return Source(
        folder,
        segments,
        scheme.legend,
        scheme.final_step,
        read_json(_files.join(folder, METADATA)) if METADATA in present else None,
        describe=functools.partial(_described, {key: info[key] for key in info if key not in _READ_KEYS}),
        final_step_is_guessed=scheme.final_step_is_guessed,
    )


def _described(other_keys: dict[str, Any], metadata: Any) -> dict[str, Any]:
    return {"metadata": metadata, "specs": None, "dataset_info": other_keys}


def _undeclared_keys(segments: Sequence[Segment], features: Sequence[Feature]) -> list[str]:
    """Of the first record. Reading reports any damage."""
    declared = [feature.name for feature in features]
    for file in [file for file in segments if isinstance(file, RecordFile) and file.num_episodes][:1]:
        window = _files.Window(file.location, file.stored_bytes, 0)
        with contextlib.suppress(_MalformedError):
            if (end := _tfrecord.record_end(window, 0)) <= _LARGEST_CHECKED_RECORD:
                keys = Example(_tfrecord.read_record(window, 0, end)).places
                return sorted(key for key in keys if key != FACTS_KEY and not _tree.is_within(key, declared))
    return []


def _look_at_final_rows(segments: Sequence[Segment]) -> tuple[list[bool], list[bool]]:
    """For episodes from all over, whether the final row is blank, and whether it has is_last."""
    files = [file for file in segments if isinstance(file, RecordFile) and file.num_episodes]
    files = files[:: max(1, len(files) // _SAMPLED_FILES)][:_SAMPLED_FILES]
    are_blank, are_marked = [], []
    for file in files:
        fitting = min(_SAMPLED_EPISODES, _SAMPLED_BYTES // max(largest_episode_bytes(file), 1)) // len(files)
        count = min(file.num_episodes, max(1, fitting))
        for item in read_episodes(file, 0, count, 0, ReadOptions(("reward",), skip_damaged=True), cached=True):
            for run in item.runs() if isinstance(item, Block) else ():
                are_blank += _facts.blank_rows(run.columns, run.last_rows).tolist()
                are_marked += _facts.flag_at(run.columns, "is_last", run.last_rows).tolist()
    return are_blank, are_marked


def _listed_files(folder: str, info: Any, sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """The files of someone else's dataset, with the counts from dataset_info.json where it has them."""
    location = _files.join(folder, DATASET_INFO)
    files: list[dict[str, Any]] = []
    try:
        if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise UsageError(f"{_files.shown(folder)}: its files are {file_format}, and only TFRecord can be read.")
        for split in info.get("splits", []):
            lengths = split.get("shardLengths", [])
            for number, length in enumerate(lengths):
                path = (split.get("filepathTemplate") or FILE_TEMPLATE).format_map(
                    {
                        "DATASET": info["name"],
                        "SPLIT": split["name"],
                        "FILEFORMAT": "tfrecord",
                        "SHARD_INDEX": f"{number:05d}",
                        "NUM_SHARDS": f"{len(lengths):05d}",
                        "SHARD_X_OF_Y": f"{number:05d}-of-{len(lengths):05d}",
                    }
                )
                if not is_inside(path) or int(length) < 0:
                    raise ValueError(f"{path} with {length} episodes")
                # A length of "0" may mean that it is not known.
                count = int(length) or _count(_files.join(folder, path), sizes.get(path, 0))
                files.append({"path": path, "split": split["name"], "episodes": count})
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise DamageError(f"{_files.shown(location)}: an entry is missing or wrong ({error}). Restore it.") from None
    listed_splits = {file["split"] for file in files}
    for path in sorted(sizes.keys() - {file["path"] for file in files}):
        match = _RECORD_FILE.fullmatch(path)
        if not match or match["name"] != info.get("name", match["name"]):
            continue
        # EnvLogger's TFDS backend names files without a total, and lists one only when it closes it.
        if match["split"] not in listed_splits or not match["total"]:
            count = _count(_files.join(folder, path), sizes[path])
            files.append({"path": path, "split": match["split"], "episodes": count})
    return sorted(files, key=lambda file: file["split"])


def _count(location: str, size: int) -> int:
    window, position, count = _files.Window(location, size), 0, 0
    while position < size:
        count += 1
        try:
            position = _tfrecord.record_end(window, position)
        except _MalformedError:  # The record is counted, so that reading reports it.
            break
    return count


def _read_legend(folder: str, features: Sequence[Feature], info: dict[str, Any], present: Container[str]) -> Legend:
    """Descriptions, label names, the licence and the citation, from where TFDS keeps them."""
    notes = {}
    for feature in features:
        labels: tuple[str, ...] = ()
        if feature.classes is not None and feature.labels_file in present:
            lines = _files.read(_files.join(folder, feature.labels_file)).decode(errors="replace").split("\n")
            labels = tuple(filter(None, map(str.strip, lines)))
        path = feature.key[1:] if feature.key[0] == STEPS else (_legend.METADATA, *feature.key)
        notes[_tree.name_of(path)] = Note(feature.description, labels, role=_role_of(feature, _tree.name_of(path)))
    licence = (info.get("redistributionInfo") or {}).get("license")
    return Legend.of(notes, description=info.get("description"), license=licence, citation=info.get("citation"))


def _role_of(feature: Feature, name: str) -> str:
    """An Image feature is a camera or depth. That is stated where its pixels alone would not show it."""
    if feature.kind != "image" or feature.key[0] != STEPS or feature.depth > 1:
        return ""
    shape = tuple(size or unknown for size, unknown in zip(feature.shape, (LEAST_SIDE, LEAST_SIDE, 3)))
    role = _roles.picture_role(name, EncodedImage(b"", shape, feature.dtype))
    pixels = np.broadcast_to(np.zeros((), feature.dtype), shape)
    return role if role and role != _roles.picture_role(name, pixels) else ""
