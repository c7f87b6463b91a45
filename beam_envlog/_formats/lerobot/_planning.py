"""Finds LeRobot datasets, and plans their reading from LeRobot's own files."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from beam_envlog._formats import _manifest
from beam_envlog._formats._reader import Found, Planning, Reader, Source, Verdict
from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats._shared import _sidecar
from beam_envlog._formats.lerobot import _features, _layouts, _meta, _verifying
from beam_envlog._formats.lerobot._features import CAMERAS, CLOCK, ENDS, INDICES, TASK, TASK_INDEX, TIMESTAMP
from beam_envlog._formats.lerobot._meta import Listed
from beam_envlog._formats.lerobot._parts import COLOURS
from beam_envlog._formats.lerobot._reading import DataFile, Dataset, Field, Ours
from beam_envlog._model import _tree, _types
from beam_envlog._model._legend import Legend, Note
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import Entry
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError

_SEGMENT_EPISODES = 256  # This keeps each range a small element.
_CARD_BYTES = 1 << 16


class LeRobotReader(Reader):
    def recognise(self, folder: str, files: Mapping[str, Entry]) -> Sequence[Found]:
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
        folder, manifest = found.location, found.manifest
        info, files = _meta.read_info(folder), _files.list_files(folder)
        listed = _meta.read_episodes(folder, info, files)
        if manifest and not _is_unchanged(folder, manifest):
            planning.notes.append(
                f"{_files.shown(folder)}: another program has changed this dataset, so it is read without the ids and "
                "the metadata that were written with it."
            )
            manifest = None
        if len(listed) != info.get("total_episodes"):
            planning.notes.append(
                f"{_files.shown(folder)}: it lists {len(listed):,} episodes, and info.json counts "
                f"{info.get('total_episodes')}."
            )
        with _meta.about(_files.join(folder, _layouts.INFO)):
            fields = _fields(info, manifest)
            events = tuple(_tree.name_of(fields[key].path) for key in ENDS if key in fields)
            legend = _legend(folder, info, fields, manifest, files).replace(event_fields=events)
            shapes = [feature["shape"] for feature in info["features"].values() if feature["dtype"] == VIDEO]
            frame_bytes, splits = sum(map(math.prod, shapes)), _meta.read_splits(info)
        dataset = Dataset(folder, _meta.is_v3(info), float(info["fps"]), fields, planning.id)
        parts = _parts(folder, manifest, planning.id) if manifest else [None] * len(listed)
        rows = dict.fromkeys((path for episode in listed for path in _paths(episode)), 0)
        for episode in listed:
            rows |= {path: rows[path] + episode.length for path in _paths(episode)}
        present = [path for path in dict.fromkeys(episode.data for episode in listed) if path in files]
        stamps = {path: Stamp.unread(_files.join(folder, path), files[path]) for path in rows if path in files}
        stamps |= zip(
            present, _files.in_parallel(lambda path: Stamp.of(_files.join(folder, path), files[path]), present)
        )

        def segment(run: list[Listed], split: str | None, ours: Ours | None) -> Segment:
            location, steps = _files.join(folder, run[0].data), sum(episode.length for episode in run)
            if run[0].data not in stamps:
                return LostSegment.of(location, len(run), split, "missing. Restore it, or download it again")
            shares = [(path, e.length / max(rows[path], 1)) for e in run for path in _paths(e) if path in stamps]
            data_bytes = stamps[run[0].data].size * steps // max(rows[run[0].data], 1)
            return DataFile(
                location=location,
                stamps=tuple(stamps[path] for path in dict(shares)),
                num_episodes=len(run),
                num_steps=steps,
                stored_bytes=round(sum(stamps[path].size * share for path, share in shares)),
                decoded_bytes=max(1, 2 * data_bytes + steps * frame_bytes),
                split=split,
                source=folder,
                legend=legend,
                dataset=dataset,
                episodes=run,
                ours=ours,
            )

        segments = [segment(run, split, parts[first]) for first, run, split in _runs(listed, splits)]
        return Source(folder, segments, legend, "action", version=str(info["codebase_version"]))

    def remains(self, folder: str, files: Mapping[str, Entry]) -> set[str]:
        if not any(path.startswith("meta/beam_envlog/") for path in files) or _manifest.MANIFEST not in files:
            return set()
        return {path for path in files if re.fullmatch(r"(data|videos)/.*\.(parquet|mp4)|meta/.*|README\.md", path)}

    def verify(self, found: Sequence[Found]) -> Iterator[Verdict]:
        for one in found:
            try:
                segments = self.plan(one, Planning("verify")).segments
                count, problems = (
                    sum(s.num_episodes for s in segments),
                    list(_verifying.problems(one.location, segments)),
                )
            except DamageError as error:
                count, problems = 0, [str(error)]
            yield Verdict(_files.shown(one.location), "dataset", count, list(dict.fromkeys(problems)))


def _paths(episode: Listed) -> list[str]:
    return [episode.data, *(path for path, _ in episode.videos.values())]


def _runs(listed: list[Listed], splits: Mapping[str, range]) -> Iterator[tuple[int, list[Listed], str | None]]:
    """Neighbours in one file and one split, each run with the place of its first."""

    def split_of(episode: Listed) -> str | None:
        return next((name for name, numbers in splits.items() if episode.number in numbers), None)

    def continues(before: Listed, episode: Listed) -> bool:
        return (before.data, before.first_row + before.length, split_of(before)) == (
            episode.data,
            episode.first_row,
            split_of(episode),
        )

    cuts = [
        0,
        *(place for place, pair in enumerate(itertools.pairwise(listed), 1) if not continues(*pair)),
        len(listed),
    ]
    for start, stop in itertools.pairwise(cuts):
        for first in range(start, stop, _SEGMENT_EPISODES):
            yield first, listed[first : min(stop, first + _SEGMENT_EPISODES)], split_of(listed[first])


def _is_unchanged(folder: str, manifest: Mapping[str, Any]) -> bool:
    digest = hashlib.sha256(_files.read(_files.join(folder, _layouts.INFO))).hexdigest()
    return any(file["path"] == _layouts.INFO and file["sha256"] == digest for file in manifest["files"])


def _parts(folder: str, manifest: Mapping[str, Any], plan_id: str) -> list[Ours | None]:
    """For each episode."""
    files = {file["path"]: _sidecar.stored_file(folder, file) for file in manifest["files"] if COLOURS in file["path"]}
    return [
        Ours(sidecar, files.get(_layouts.own_file(serial, COLOURS)), first)
        for serial, sidecar in enumerate(_sidecar.listed(folder, manifest, plan_id))
        for first in range(sidecar.episodes)
    ]


def _fields(info: Mapping[str, Any], manifest: Mapping[str, Any] | None) -> dict[str, Field]:
    written = dict(_types.leaf_types(_manifest.schema_of(manifest).steps)) if manifest else {}
    fields = {}
    for key, path in _features.paths_of(key for key in info["features"] if key not in INDICES).items():
        feature = info["features"][key]
        described = feature.get("info") or feature.get("video_info") or {}
        is_depth = any(described.get(name) for name in ("is_depth_map", "video.is_depth_map"))
        path = (f"source_{TASK}", *path[1:]) if path[0] == TASK else path
        fields[key] = Field(path, feature["dtype"], written[path].shape if path in written else None, is_depth)
    return fields


def _legend(
    folder: str,
    info: Mapping[str, Any],
    fields: Mapping[str, Field],
    manifest: Mapping[str, Any] | None,
    files: Mapping[str, Entry],
) -> Legend:
    if manifest:
        return _manifest.schema_of(manifest).legend.without_notes(TASK_INDEX).with_notes({TIMESTAMP: CLOCK})
    notes, cameras = {TIMESTAMP: CLOCK}, []
    for key, field in fields.items():
        feature = info["features"][key]
        names = feature.get("names") or ()
        if isinstance(names, dict):  # Names may be listed by group, or each with its position.
            names = [name for key, own in names.items() for name in (own if isinstance(own, list) else [key])]
        if field.dtype in (VIDEO, "image"):
            cameras += [] if key.startswith("observation.images.") else [(CAMERAS, key)]
        elif [len(names)] == list(feature["shape"]) != [1] and all(isinstance(name, str) for name in names):
            notes[_tree.name_of(field.path)] = Note(dimensions=tuple(names))
    size = min(files[_layouts.CARD].size, _CARD_BYTES) if _layouts.CARD in files else 0
    card = _files.read(_files.join(folder, _layouts.CARD), 0, size).decode("utf-8-sig", "replace") if size else ""
    licence = re.search(r"""\A---\s(?:(?!---).*\n)*?license: *["']?([\w.-]+)""", card)
    citation = re.search(r"```bibtex\s+(@.*?)\s*```", card, re.DOTALL)
    robot = info.get("robot_type")
    legend = Legend.of(
        notes,
        fps=float(info["fps"]),
        robot_type=robot and str(robot),
        license=licence and licence[1],
        citation=citation and citation[1],
    )
    return legend.replace(dataset=(*legend.dataset, *cameras))
