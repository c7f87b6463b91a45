"""Finds LeRobot datasets, and plans their reading from LeRobot's own files."""

import hashlib
import itertools
import math
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats import _edits, _manifest
from beam_envlog._formats._edits import changed_or_damaged
from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._formats._reader import Found, Planning, Reader, Source, Verdict
from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats.lerobot import _layouts, _scores, _texts
from beam_envlog._formats.lerobot._features import ENTRIES, TASK, TASK_INDEX
from beam_envlog._formats.lerobot.reading import _fields, _findings, _meaning, _meta, _score_files, _verifying
from beam_envlog._formats.lerobot.reading._data_file import DataFile, Ours
from beam_envlog._formats.lerobot.reading._dataset import Dataset, Listed, episode_id
from beam_envlog._formats.lerobot.reading._findings import Findings
from beam_envlog._formats.lerobot.reading._placing_rows import Placed, place_rows
from beam_envlog._formats.lerobot.reading._placing_videos import VideoSpan, place_videos
from beam_envlog._formats.lerobot.reading._score_files import ScoreFile
from beam_envlog._formats.lerobot.writing._parts import COLOURS
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model import _tree
from beam_envlog._model._legend import Legend, Note
from beam_envlog._system import _files
from beam_envlog._system._limits import MAX_FRAME_SIDE
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError

_TELLING = re.compile(r"data/.*|meta/(info\.json|episodes/.*|(?!episodes_stats)[^/]*\.(jsonl|parquet))")
_MOST_SEARCHED_BYTES = 8 << 10
FAILS_CHECKSUM = f"it fails its checksum. Restore it, or if it was changed on purpose, delete {MANIFEST}"
_SEGMENT_EPISODES = 256  # This keeps each range a small element.
_USUAL_FRAME_BYTES = 480 * 640 * 3


class Changes(NamedTuple):
    is_edited: bool = False  # Our ids, endings and metadata may be those of other rows or tasks.
    other_videos: frozenset[str] = frozenset()  # What is stated of their colours is of other frames.
    damaged_videos: frozenset[str] = frozenset()


def find(folder: str, manifest: Mapping[str, Any], placed: Sequence[Placed], files: Mapping[str, FileInfo]) -> Changes:
    telling = [file for file in manifest["files"] if _TELLING.fullmatch(file["path"]) and not file.get("carried")]
    videos = [file for file in manifest["files"] if file.get("table") == "videos"]
    sizes = {file["path"]: file["size"] for file in videos}
    tables = [path for path in changed_or_damaged(folder, telling, files) if path in files]
    edited = {path for path in tables if _edits.is_edit(folder, path)}
    # Any other damage is reported where it is read, and loses none of our ids.
    for file in telling:
        if (path := file["path"]) in tables and path.startswith("meta/") and files[path].size == file["size"]:
            location = _files.join(folder, path)
            if path not in edited or (file["size"] <= _MOST_SEARCHED_BYTES and _is_a_bit_off(location, file["sha256"])):
                raise DamageError(f"{_files.shown(location)}: {FAILS_CHECKSUM}.")
    counted = sum(file["episodes"] for file in manifest["files"] if file.get("table") == _sidecar.TABLE)
    is_edited = bool(edited) or [episode.number for episode in placed] != list(range(counted))
    changed = frozenset(path for path in changed_or_damaged(folder, videos, files) if path in files)
    # A video has no checksum of its own. Encoding it anew changes its size, and a flipped bit does not.
    damaged = frozenset(path for path in changed if files[path].size == sizes[path] and not is_edited)
    return Changes(is_edited, changed, damaged)


def _is_a_bit_off(location: str, sha256: str) -> bool:
    """A flipped bit can leave a text or a number valid, so that it looks like an edit."""
    content, start = _files.read(location), hashlib.sha256()
    for place, byte in enumerate(content):
        for bit in range(8):
            (tried := start.copy()).update(bytes([byte ^ 1 << bit]) + content[place + 1 :])
            if tried.hexdigest() == sha256:
                return True
        start.update(bytes([byte]))
    return False


class LeRobotReader(Reader):
    own_files = re.compile(
        r"meta/(info\.json|stats\.json|tasks\.(jsonl|parquet)|episodes(_stats)?\.jsonl|episodes/.*\.parquet)"
        r"|meta/beam_envlog/.*|images/.*\.(png|jpe?g|tiff?)"
    )

    def recognise(self, folder: str, files: Mapping[str, FileInfo]) -> Sequence[Found]:
        location = _files.join(folder, "info.json")
        if _files.basename(folder) not in ("meta", "meta_data") or "info.json" not in files:
            return []
        if b"codebase_version" not in _files.read(location) and not any(
            "episode" in name or "tasks" in name for name in files
        ):
            return []
        if _files.basename(folder) == "meta_data":
            raise _meta.unread_version(_files.parent(folder), "v1")
        _meta.read_info(_files.parent(folder))
        return [Found(_files.parent(folder))]

    def plan(self, found: Found, planning: Planning) -> Source:
        folder, manifest, findings = found.location, found.manifest, Findings(found.location)
        files = _files.list_files(folder)
        info = _findings.mended(folder, _meta.read_info(folder), files, findings)
        placed, is_counted = place_rows(folder, info, files, findings)
        changes = find(folder, manifest, placed, files) if manifest else Changes()
        if changes.is_edited:
            planning.notes.append(
                f"{_files.shown(folder)}: another program has changed this dataset, so it is read without the ids and "
                "the metadata that were written with it."
            )
            manifest = None
        written = _manifest.schema_of(manifest) if manifest else None
        sample = _fields.take_sample(folder, placed)
        with _meta.about(_files.join(folder, _layouts.INFO)):
            fps, declared = _fields.rate(info, sample, findings), _fields.features(info, sample, findings)
            fields, splits = _fields.fields(declared, written), _meta.read_splits(info)
            if written:
                legend = written.legend.without_notes(TASK_INDEX)
            else:
                legend = _fields.legend(folder, info, declared, fields, sample, files)
        of_groot = _fields.modality(folder, files)
        legend = _meaning.described(legend, declared, fields, of_groot)
        for key in _fields.unused_cameras(info, of_groot, files, findings):
            legend = legend.with_notes({_tree.name_of(fields.pop(key).path): Note("It has no videos.")})
        entries = dict.fromkeys((ENTRIES, key) for episode in placed for key in episode.claim.entries)
        known_entries = frozenset(legend.values(ENTRIES))
        legend = _fields.with_clock(legend, fields, fps)
        legend = legend.replace(dataset=tuple(dict.fromkeys([*legend.dataset, *entries])))

        cameras = [key for key, field in fields.items() if field.dtype == VIDEO]
        videos = place_videos(placed, cameras, info, fps, files, findings)
        if changes.damaged_videos:
            videos = [_with_damage(spans, changes.damaged_videos) for spans in videos]
        task_table = _texts.table_file(TASK, _meta.is_v3(info), files)
        shapes = {key: _frame_shape(declared[key]) for key in cameras}
        dataset = Dataset(folder, task_table, fps, fields, is_counted, planning.id, shapes, changes.other_videos)
        _verifying.check(dataset, info, placed, splits, findings)
        scores = list(_usable_scores(dataset, placed, files, planning))
        legend = _with_scores(legend, scores)
        planning.notes += findings.messages()
        planning.flaws += findings.messages()

        listed = [Listed.of(*pair, known_entries) for pair in zip(placed, videos)]
        if len(splits) > 1:
            listed = [_in_one_split(episode, splits) for episode in listed]
        frame_bytes = sum(_frame_bytes(declared[key]) for key in cameras)
        parts = _parts(folder, manifest, planning.id) if manifest else [None] * len(listed)
        make = _SegmentMaker(dataset, listed, files, legend, frame_bytes, scores)
        segments = [make.segment(first, run, split, parts[first]) for first, run, split in _runs(listed, splits)]
        others = {key: value for key, value in info.items() if key not in _layouts.OWN_KEYS}
        version = str(info["codebase_version"])
        metadata = {"codebase_version": version, **others} if others else None
        subjects = (
            _texts.subject_of(key) for key, own in fields.items() if legend.note(_tree.name_of(own.path)).labels
        )
        tables = frozenset(_texts.table_file(subject, _meta.is_v3(info), files) for subject in subjects if subject)
        return Source(
            folder, segments, legend, "action", metadata, version=version, is_edited=not manifest, listed_files=tables
        )

    def remains(self, folder: str, files: Mapping[str, FileInfo]) -> set[str]:
        if not any(path.startswith("meta/beam_envlog/") for path in files) or _manifest.MANIFEST not in files:
            return set()
        return {path for path in files if re.fullmatch(r"(data|videos)/.*\.(parquet|mp4)|meta/.*|README\.md", path)}

    def verify(self, found: Sequence[Found]) -> Iterator[Verdict]:
        for one in found:
            try:
                segments = self.plan(one, planning := Planning(uuid.uuid4().hex)).segments
                count = sum(segment.num_episodes for segment in segments)
                problems = [*planning.flaws, *_verifying.problems(one.location, segments)]
            except DamageError as error:
                count, problems = 0, [str(error)]
            yield Verdict(_files.shown(one.location), "dataset", count, list(dict.fromkeys(problems)))


def _usable_scores(
    dataset: Dataset, placed: Sequence[Placed], files: Mapping[str, FileInfo], planning: Planning
) -> Iterator[ScoreFile]:
    """Any other file among them is a side file."""
    lengths = np.array([episode.rows.length for episode in placed], np.int64)
    names = [_tree.name_of(field.path) for field in dataset.fields.values()]
    for path, found in _score_files.find(dataset.folder, files, lengths):
        if not isinstance(found, str) and _tree.overlaps(f"{_scores.GROUP}/{found.name}", names):
            found = "a feature has its name"
        elif not isinstance(found, str) and any(episode.number != n for n, episode in enumerate(placed)):
            found = "the dataset's episodes have a gap or a repeat"
        if isinstance(found, str):
            planning.notes.append(f"{_files.shown(_files.join(dataset.folder, path))}: {found}, so it is not read.")
        else:
            yield found


def _with_scores(legend: Legend, scores: Sequence[ScoreFile]) -> Legend:
    """The files overrule what a manifest says of them."""
    paths = (((_scores.GROUP, file.name, key), file) for file in scores for key in file.columns)
    notes = {_tree.name_of(path): file.heading.to_note() for path, file in paths}
    return legend.with_value(_scores.SCORERS, None).with_notes(notes)


def _frame_shape(feature: Mapping[str, Any]) -> tuple[int | None, ...]:
    """Some datasets list the channels first."""
    shape = feature.get("shape")
    sizes = [_meta.count_in(size) for size in shape] if isinstance(shape, list) and len(shape) == 3 else [None, None, 3]
    return (*sizes[1:], sizes[0]) if sizes[0] in (1, 3) and sizes[2] not in (1, 3) else tuple(sizes)


def _frame_bytes(feature: Mapping[str, Any]) -> int:
    shape = feature.get("shape")
    sizes = [_meta.count_in(size) for size in shape] if isinstance(shape, list) else []
    return min(math.prod(size or 1 for size in sizes), 3 * MAX_FRAME_SIDE**2) if len(sizes) > 1 else _USUAL_FRAME_BYTES


class _SegmentMaker:
    def __init__(
        self,
        dataset: Dataset,
        listed: Sequence[Listed],
        files: Mapping[str, FileInfo],
        legend: Legend,
        frame_bytes: int,
        scores: Sequence[ScoreFile],
    ) -> None:
        self._scores = scores
        self._dataset, self._legend, self._frame_bytes = dataset, legend, frame_bytes
        self._rows: Counter[str] = Counter()  # Each file holds this many rows or frames.
        for episode in (episode for episode in listed if not episode.damage):
            self._rows.update(dict.fromkeys(_paths(episode), episode.length))
        data_files = {episode.data for episode in listed}

        def stamp(path: str) -> Stamp:
            return (Stamp.of if path in data_files else Stamp.unread)(_files.join(dataset.folder, path), files[path])

        present = [path for path in self._rows if path in files]
        threads = 16 if _files.store_of(dataset.folder).requests_are_slow else 1
        self._stamps = dict(zip(present, _files.in_parallel(stamp, present, threads)))

    def segment(self, first: int, run: list[Listed], split: str | None, ours: Ours | None) -> Segment:
        folder, stamps, steps = self._dataset.folder, self._stamps, sum(episode.length for episode in run)
        location, shared = _files.join(folder, run[0].data), {"source": folder, "legend": self._legend}
        if cause := run[0].damage:
            ids = [episode_id(folder, episode) for episode in run]
            return LostSegment.of(location, len(run), split, cause, ids=ids, **shared)
        shares = [(path, e.length / max(self._rows[path], 1)) for e in run for path in _paths(e) if path in stamps]
        data_bytes = sum(stamps[path].size * share for path, share in shares if path == run[0].data)
        return DataFile(
            location=location,
            stamps=(*(stamps[path] for path in dict(shares)), *(file.stamp for file in self._scores)),
            num_episodes=len(run),
            num_steps=steps,
            stored_bytes=round(sum(stamps[path].size * share for path, share in shares)),
            decoded_bytes=max(1, 2 * round(data_bytes) + steps * self._frame_bytes),
            table_bytes=2 * round(data_bytes),
            split=split,
            source=folder,
            legend=self._legend,
            dataset=self._dataset,
            episodes=run,
            ours=ours,
            scores=tuple(file.of_episodes(first, first + len(run)) for file in self._scores),
        )


def _paths(episode: Listed) -> list[str]:
    return [episode.data, *(span.path for span in episode.videos.values() if not span.damage)]


def _runs(listed: list[Listed], splits: Mapping[str, range]) -> Iterator[tuple[int, list[Listed], str | None]]:
    """Neighbours in one file and one split, each run with the place of its first."""

    def split_of(episode: Listed) -> str | None:
        return next((name for name, numbers in splits.items() if episode.number in numbers), None)

    def continues(before: Listed, episode: Listed) -> bool:
        is_alike = (before.data, before.damage, split_of(before)) == (episode.data, episode.damage, split_of(episode))
        return is_alike and (bool(episode.damage) or before.first_row + before.length == episode.first_row)

    starts = [place for place, pair in enumerate(itertools.pairwise(listed), 1) if not continues(*pair)]
    for start, stop in itertools.pairwise([0, *starts, len(listed)]):
        for first in range(start, stop, _SEGMENT_EPISODES):
            yield first, listed[first : min(stop, first + _SEGMENT_EPISODES)], split_of(listed[first])


def _with_damage(spans: Mapping[str, VideoSpan], damaged: frozenset[str]) -> dict[str, VideoSpan]:
    return {key: own._replace(damage=FAILS_CHECKSUM) if own.path in damaged else own for key, own in spans.items()}


def _in_one_split(episode: Listed, splits: Mapping[str, range]) -> Listed:
    """A guess could put an episode for testing among those for training."""
    own = [name for name, numbers in splits.items() if episode.number in numbers]
    if len(own) == 1 or episode.damage:
        return episode
    cause = f"it puts episodes in {' and '.join(own) or 'no split'}. Correct its splits"
    return episode._replace(data=_layouts.INFO, damage=cause)


def _parts(folder: str, manifest: Mapping[str, Any], plan_id: str) -> list[Ours | None]:
    """For each episode."""
    files = {file["path"]: _sidecar.stored_file(folder, file) for file in manifest["files"] if COLOURS in file["path"]}
    return [
        Ours(sidecar, files.get(_layouts.own_file(serial, COLOURS)), first)
        for serial, sidecar in enumerate(_sidecar.listed(folder, manifest, plan_id))
        for first in range(sidecar.episodes)
    ]
