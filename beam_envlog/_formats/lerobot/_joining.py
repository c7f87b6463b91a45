"""Joins what the parts have written apart, where LeRobot's tools need it in one file.

Its merge breaks a dataset with several tables of episodes. Its streaming loader takes a row's index for the number of
its frame, and so shows wrong frames once a camera has two files.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._writer import Part
from beam_envlog._formats.lerobot import _layouts, _parts
from beam_envlog._formats.lerobot._layouts import EPISODE_TABLE, LAYOUTS
from beam_envlog._system import _files
from beam_envlog._video import _clips, _encoding, _tags
from beam_envlog._video._clips import Clip

MOST_JOINED_BYTES = 1 << 30  # One worker copies them, after all others are done.


def videos_of(parts: Sequence[Part], camera: str) -> dict[str, StoredFile]:
    """By their keys, in the order of their episodes."""
    files = (item for part in parts for item in sorted(part.files.items()))
    return {key: file for key, file in files if key.startswith(f"videos/{camera}/")}


def joined(folder: str, parts: Sequence[Part], fps: float, appends: bool, outputs: Outputs) -> list[Part]:
    """The table of episodes goes to `outputs`, and a joined video to the first part. Appending rewrites no video."""
    videos, replaced, cameras = outputs.sibling(), set[str](), []
    if not appends and sum(part.steps for part in parts) <= _parts.VIDEO_FILE_SECONDS * fps:
        for camera in parts[0].summary:
            if _join_videos(files := videos_of(parts, camera), camera, fps, videos):
                cameras.append(camera)
                replaced.update(files)
    table = _parts.Table(outputs, _layouts.numbered(EPISODE_TABLE, 0))
    for rows in _episode_rows(folder, parts):
        table.add(_pointed_anew(rows, cameras, fps))
    table.close()

    def stays(key: str) -> bool:
        return key not in replaced and not key.startswith(_layouts.EPISODE_TABLES)

    first, *rest = (part._replace(files={k: file for k, file in part.files.items() if stays(k)}) for part in parts)
    return [first._replace(files=first.files | videos.finish()), *rest]


def _clip(file: StoredFile) -> Clip:
    with _files.open_for_reading(file.location) as source:
        degrees = _tags.rotation(source)
        with _clips.open_video(source) as stream:
            clip = _clips.whole(stream)
    return dataclasses.replace(clip, form=clip.form._replace(rotation=degrees))


def _join_videos(files: dict[str, StoredFile], camera: str, fps: float, outputs: Outputs) -> bool:
    if len(files) < 2 or sum(file.size for file in files.values()) > MOST_JOINED_BYTES:
        return False
    forms = {_clip(file).form for file in files.values()}
    if len({form._replace(delay=0) for form in forms}) > 1:
        return False
    form = max(forms, key=lambda own: own.delay)
    with outputs.seekable(_layouts.numbered(LAYOUTS["3.0"].video, 0, camera)) as path, open(path, "wb") as target:
        muxer = _clips.Muxer(target, _encoding.rate_of(fps))
        for file in files.values():
            muxer.add(dataclasses.replace(_clip(file), form=form))
        muxer.close()
    return True


def _episode_rows(folder: str, parts: Sequence[Part]) -> Iterator[Any]:
    """A part that was published before has no table of its own, and its rows are in the dataset's."""

    def own_table(part: Part) -> StoredFile | None:
        return part.files.get(_layouts.numbered(EPISODE_TABLE, part.place.serial))

    for are_published, group in itertools.groupby(parts, lambda part: own_table(part) is None):
        if are_published:  # They are always the first.
            locations = [_files.join(folder, _layouts.numbered(EPISODE_TABLE, 0))]
        else:
            locations = [file.location for file in map(own_table, group) if file]
        left = sum(part.episodes for part in group) if are_published else None
        for location in locations:
            with _files.open_for_reading(location) as source:
                file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
                for batch in file.iter_batches(_parts.GROUP_EPISODES, use_threads=False):
                    rows = pa.Table.from_batches([batch]).slice(0, left)
                    left = left and left - len(rows)
                    yield from [rows] if len(rows) else []


def _pointed_anew(rows: Any, cameras: Sequence[str], fps: float) -> Any:
    zeros = np.zeros(len(rows), np.int64)
    changes: dict[str, Any] = {f"meta/episodes/{name}_index": zeros for name in ("chunk", "file")}
    for camera in cameras:
        changes |= {f"videos/{camera}/{name}_index": zeros for name in ("chunk", "file")}
        for end in ("from", "to"):
            frames = _arrow.to_numpy(rows[f"dataset_{end}_index"].combine_chunks())
            changes[f"videos/{camera}/{end}_timestamp"] = frames / fps
    for name, values in changes.items():
        place = rows.schema.get_field_index(name)
        rows = rows.set_column(place, rows.field(place), _arrow.primitives(values, rows.field(place).type))
    return rows
