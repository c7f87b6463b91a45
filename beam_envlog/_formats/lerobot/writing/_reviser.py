"""Decides what must be written again when episodes of a published dataset are removed, patched or renumbered.

Rows have the numbers of their episode, their frame and their task, so tables change easily. Videos have none of those.
One of v3.0 keeps its name, and is copied only to cut an episode out. One of v2.1 is renamed for its episode.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beam_envlog._formats._output import StoredFile
from beam_envlog._formats._writer import Change, Part
from beam_envlog._formats.lerobot import _features, _layouts, _texts
from beam_envlog._formats.lerobot._features import TASK_INDEX, Feature
from beam_envlog._formats.lerobot._layouts import CHUNK_FILES, LAYOUTS
from beam_envlog._formats.lerobot.reading import _rows
from beam_envlog._formats.lerobot.reading._meta import about
from beam_envlog._formats.lerobot.writing import _joining, _parts, _revising
from beam_envlog._formats.lerobot.writing._revising import Cut, PartRevision
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._system import _files
from beam_envlog._video import _index
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import _MalformedError

_VIDEO_NUMBERS = re.compile(r"videos/.*/chunk-(\d+)/file-(\d+)\.mp4")


class _Videos(NamedTuple):
    """Those of one published part."""

    kept: dict[str, StoredFile]
    cuts: dict[str, Cut]
    places: dict[str, Array]  # By camera, each episode that stays has the number of its file and its first frame.
    moved_cameras: set[str]  # Some episode starts at another frame of these than it did.


class LeRobotReviser:
    def __init__(self, folder: str, schema: Schema, parts: Sequence[Part], version: str, fps: float) -> None:
        self._folder, self._schema, self._parts, self._version, self._fps = folder, schema, parts, version, fps
        self._cameras = [feature.key for feature in _features.features_of(schema) if feature.dtype == VIDEO]
        self._labels = schema.legend.note(TASK_INDEX).labels
        self._patched_texts: dict[int, list[str]] = {}

    @functools.cached_property
    def _listed(self) -> dict[str, Any]:
        """The columns of the list of episodes, without their statistics."""
        if self._version == "2.1":
            with about(location := _files.join(self._folder, _layouts.EPISODE_LINES)):
                lines = list(map(json.loads, _files.read(location).splitlines()))
                return {"tasks": [own["tasks"] for own in lines], "length": np.array([own["length"] for own in lines])}
        episodes = range(sum(part.episodes for part in self._parts))
        is_wanted = re.compile("tasks|length|videos/.*").fullmatch
        table = pa.concat_tables(_joining.published_rows(self._folder, episodes, lambda name: bool(is_wanted(name))))
        numbers = {name: _rows.values(table[name]) for name in table.schema.names if name != "tasks"}
        return numbers | {"tasks": table["tasks"].to_pylist()}

    @functools.cached_property
    def _bounds(self) -> list[int]:
        return list(itertools.accumulate((part.episodes for part in self._parts), initial=0))

    @functools.cached_property
    def _texts(self) -> list[list[str]]:
        """For each published episode, the entries in the table of tasks that its rows point to."""
        # A table cannot hold text that is not Unicode, and has it with backslashes.
        labels = {own.encode(errors="backslashreplace").decode(): own for own in self._labels}
        texts = [[labels.get(task, task) for task in tasks] for tasks in self._listed["tasks"]]
        annotations = [feature.key for feature in _numbered_by_tasks(self._schema) if feature.key != TASK_INDEX]
        for part, first in zip(self._parts if annotations else (), self._bounds):
            lengths = self._listed["length"][first : first + part.episodes]
            for start, stop, rows in _revising.rows_of(part, self._version, lengths, annotations):
                for key in annotations:
                    added = _texts_by_episode(_rows.values(rows[key]), lengths[start:stop], self._labels)
                    for own, more in zip(texts[first + start : first + stop], added):
                        own += more
        return texts

    def note_patches(self, numbers: Array, patches: Block) -> None:
        self._patched_texts |= {number: [] for number in numbers.tolist()}
        for feature in _numbered_by_tasks(patches.schema):
            labels = patches.legend.note(_tree.name_of(feature.path)).labels
            texts = _texts_by_episode(_tree.get(patches.columns, feature.path), patches.lengths, labels)
            for number, own in zip(numbers.tolist(), texts):
                self._patched_texts[number] += own

    def with_used_labels(self, schema: Schema, staying: Array, added: Sequence[Schema]) -> Schema:
        old = (text for number in staying.tolist() for text in self._patched_texts.get(number) or self._texts[number])
        used = dict.fromkeys([*old, *(text for own in added for text in own.legend.note(TASK_INDEX).labels)])
        names = [_tree.name_of(feature.path) for feature in _numbered_by_tasks(schema)]
        # Tasks are numbered as they first occur, unless annotations have brought their source's order.
        labels = tuple(used if len(names) == 1 else filter(used.__contains__, schema.legend.note(TASK_INDEX).labels))
        notes = {name: schema.legend.note(name)._replace(labels=labels) for name in names}
        return schema._replace(legend=schema.legend.with_notes(notes))

    def shift(self, first_episode: int) -> int:
        found = (_VIDEO_NUMBERS.fullmatch(key) for part in self._parts for key in part.files)
        highest = max((int(own[1]) * CHUNK_FILES + int(own[2]) for own in found if own), default=-1)
        # LeRobot's recorder goes on with the number after that of the last episode's file, so that one is left free.
        return highest + 2 - first_episode if highest >= first_episode else 0

    def revisions(self, schema: Schema, changes: Sequence[Change]) -> list[PartRevision | None] | None:
        if _forms(schema) != _forms(self._schema):
            return None
        labels = schema.legend.note(TASK_INDEX).labels
        numbers = {label: number for number, label in enumerate(labels)}
        renumbered = {label for number, label in enumerate(self._labels) if numbers.get(label) != number}
        has_same_metadata = _metadata_form(schema) == _metadata_form(self._schema)
        if has_same_metadata and not renumbered and all(map(_is_as_it_was, changes)):
            return [None] * len(changes)
        revisions: list[PartRevision | None] = []
        for change, videos, first in zip(changes, self._videos(changes), self._bounds):
            own = slice(first, first + change.part.episodes)
            has_new_rows = change.is_patched | [not renumbered.isdisjoint(texts) for texts in self._texts[own]]
            has_same_videos = videos.kept.keys() == {key for key in change.part.files if key.startswith("videos/")}
            has_same_videos = has_same_videos and not videos.cuts and not videos.moved_cameras
            is_right = has_same_metadata and has_same_videos and _is_as_it_was(change) and not has_new_rows.any()
            if is_right or change.place is None:
                revisions.append(None)
                continue
            lengths = self._listed["length"][own]
            kept = videos.kept | dict(self._kept_tables(change, lengths, has_new_rows))
            published = self._folder, self._schema, self._version, self._fps, change.part
            revisions.append(
                PartRevision(*published, change.place, lengths, change.stays, kept, videos.cuts, videos.places)
            )
        return revisions

    def _kept_tables(self, change: Change, lengths: Array, has_new_rows: Array) -> Iterator[tuple[str, StoredFile]]:
        (part, place, stays, _), before = change, change.part.place
        assert place
        if self._cameras and stays.all():
            colours = part.files[_layouts.own_file(before.serial, _parts.COLOURS)]
            yield _layouts.own_file(place.serial, _parts.COLOURS), colours
        if self._version == "2.1":
            has_moved = before.first_episode + np.arange(len(stays)) != place.first_episode + np.cumsum(stays) - 1
            has_moved |= before.first_row + np.cumsum(lengths) != place.first_row + np.cumsum(lengths * stays)
            numbers = before.first_episode + np.flatnonzero(stays & ~has_moved & ~has_new_rows)
            yield from ((path, part.files[path]) for path in map(LAYOUTS["2.1"].data_path, numbers.tolist()))

    def _videos(self, changes: Sequence[Change]) -> list[_Videos]:
        videos = [_Videos({}, {}, {}, set()) for _ in changes]
        for camera in self._cameras:
            (self._rename_videos if self._version == "2.1" else self._cut_videos)(camera, changes, videos)
        return videos

    def _rename_videos(self, camera: str, changes: Sequence[Change], videos: Sequence[_Videos]) -> None:
        path = functools.partial(LAYOUTS["2.1"].video_path, camera=camera)
        for (part, place, stays, _), own in zip(changes, videos):
            numbers = part.place.first_episode + np.flatnonzero(stays)
            for new, old in enumerate(numbers.tolist(), place.first_episode if place else 0):
                own.kept[path(new)] = part.files[path(old)]

    def _cut_videos(self, camera: str, changes: Sequence[Change], videos: Sequence[_Videos]) -> None:
        """Where files were joined, several parts point into one. It belongs to the first of them."""
        listed, stays = self._listed, np.concatenate([change.stays for change in changes])
        stored = {key: file for part in self._parts for key, file in part.files.items()}
        files = listed[f"videos/{camera}/chunk_index"] * CHUNK_FILES + listed[f"videos/{camera}/file_index"]
        firsts = np.rint(listed[f"videos/{camera}/from_timestamp"] * self._fps).astype(np.int64)
        order, new_firsts = np.lexsort((firsts, files)), firsts.copy()
        for members in np.split(order, np.flatnonzero(np.diff(files[order])) + 1):
            if not len(left := members[stays[members]]):
                continue
            path, lengths = LAYOUTS["3.0"].video_path(int(files[left[0]]), camera), listed["length"][left]
            owner = videos[int(np.searchsorted(self._bounds, left.min(), "right")) - 1]
            # An append of an earlier release could copy episodes out of the joined file, and leave their frames in it.
            may_lose_frames = len(left) < len(members) or (not stays.all() and files[left[0]] == 0)
            if may_lose_frames and (cut := _cut_to(stored[path], firsts[left], lengths)):
                owner.cuts[path] = cut
                new_firsts[left] = np.cumsum(cut.lengths) - cut.lengths + firsts[left] - cut.firsts
            else:
                owner.kept[path] = stored[path]
        for own, (start, stop) in zip(videos, itertools.pairwise(self._bounds)):
            left = start + np.flatnonzero(stays[start:stop])
            own.places[camera] = np.stack([files[left], new_firsts[left]], axis=1)
            own.moved_cameras.update([camera] * bool((new_firsts[left] != firsts[left]).any()))


def _cut_to(video: StoredFile, firsts: Array, lengths: Array) -> Cut | None:
    """Keeps these episodes, with the hidden frames that they need. It gives None if that is all of the video."""
    with about(video.location), _files.open_for_reading(video.location) as file:
        if (index := _index.read_index(file)) is None or firsts[-1] + lengths[-1] > len(index.places):
            raise _MalformedError("the video is damaged")
    keys = np.flatnonzero(index.packets["is_key"])
    starts = keys[index.packets["frame"][keys].searchsorted(firsts, "right") - 1]
    stops = np.array([index.places[first : first + length].max() + 1 for first, length in zip(firsts, lengths)])
    return Cut(video, starts, stops - starts) if (stops - starts).sum() < len(index.packets) else None


def _is_as_it_was(change: Change) -> bool:
    before, now = change.part.place, change.place
    if now is None or not change.stays.all() or change.is_patched.any():
        return False
    return (before.serial, before.first_episode, before.first_row) == (now.serial, now.first_episode, now.first_row)


def _forms(schema: Schema) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(feature.key, feature.dtype, feature.shape) for feature in _features.features_of(schema)]


def _metadata_form(schema: Schema) -> object:
    return _parts.types_of(schema), _sidecar.signature(schema)


def _numbered_by_tasks(schema: Schema) -> list[Feature]:
    def is_annotation(feature: Feature) -> bool:
        return _texts.is_annotation(feature.key) and bool(schema.legend.note(_tree.name_of(feature.path)).labels)

    return [own for own in _features.features_of(schema) if own.key == TASK_INDEX or is_annotation(own)]


def _texts_by_episode(numbers: Array, lengths: Array, labels: Sequence[str]) -> Iterator[list[str]]:
    for own in np.split(numbers, np.cumsum(lengths)[:-1]):
        yield [labels[int(number)] for number in dict.fromkeys(own.ravel().tolist()) if 0 <= number < len(labels)]
