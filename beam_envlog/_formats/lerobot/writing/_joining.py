"""Joins what the parts have written apart, where LeRobot's tools need it in one file.

Its merge breaks a dataset with several tables of episodes. Before 0.7, its streaming loader took a row's index for the
number of its frame, and so needs one video for each camera.
"""

import dataclasses
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._output import Outputs, StoredFile
from beam_envlog._formats._shared import _arrow
from beam_envlog._formats._writer import Part
from beam_envlog._formats.lerobot import _layouts
from beam_envlog._formats.lerobot._layouts import EPISODE_TABLE, LAYOUTS
from beam_envlog._formats.lerobot.reading._meta import about
from beam_envlog._formats.lerobot.writing import _parts
from beam_envlog._system import _files, _stamps
from beam_envlog._system._stamps import Stamp
from beam_envlog._video import _clips, _encoding, _index
from beam_envlog._video._clips import Clip

MOST_JOINED_BYTES = 1 << 30  # One worker copies them, after all others are done.
_SMALL_BYTES = 2 << 20


def videos_of(parts: Sequence[Part], camera: str) -> dict[str, StoredFile]:
    """By their keys, in the order of their episodes."""
    files = (item for part in parts for item in sorted(part.files.items()))
    return {key: file for key, file in files if key.startswith(f"videos/{camera}/")}


def joined(folder: str, parts: Sequence[Part], fps: float, appends: bool, outputs: Outputs) -> list[Part]:
    """The table of episodes goes to `outputs`, and a joined video to the first part. Appending rewrites no video."""
    videos, replaced, cameras = outputs.sibling(), set[str](), []
    if not appends and (steps := sum(part.steps for part in parts)) <= _parts.VIDEO_FILE_SECONDS * fps:
        for camera in parts[0].summary:
            if _join_videos(files := videos_of(parts, camera), camera, steps, fps, videos):
                cameras.append(camera)
                replaced.update(files)
    table = _parts.TableFile(outputs, _layouts.numbered(EPISODE_TABLE, 0))
    for rows in _episode_rows(folder, parts):
        table.add(_pointed_anew(rows, cameras, fps))
    table.close()

    def stays(key: str) -> bool:
        return key not in replaced and not key.startswith(_layouts.EPISODE_TABLES)

    first, *rest = (part._replace(files={k: file for k, file in part.files.items() if stays(k)}) for part in parts)
    return [first._replace(files=first.files | videos.finish()), *rest]


def _stamps_of(files: Iterable[StoredFile]) -> list[Stamp]:
    return [Stamp(file.location, file.size, 0, file.sha256) for file in files]


def _opened(stamps: Iterable[Stamp]) -> Iterator[Any]:
    """One after another, as file objects. A store is asked for several small files at once, and for each only once."""

    def content_of(stamp: Stamp) -> tuple[Stamp, bytes]:
        return stamp, _files.read_if_small(stamp.location, stamp.size, _SMALL_BYTES)

    for stamp, content in _files.ahead(content_of, stamps):
        with io.BytesIO(content) if content else _stamps.open_file(stamp) as source:
            yield source


def _clip(source: Any) -> Clip:
    degrees = _index.rotation(source)
    with _clips.open_video(source) as stream:
        clip = _clips.whole(stream)
    return dataclasses.replace(clip, form=clip.form._replace(rotation=degrees))


def _join_videos(files: dict[str, StoredFile], camera: str, steps: int, fps: float, outputs: Outputs) -> bool:
    if len(files) < 2 or sum(file.size for file in files.values()) > MOST_JOINED_BYTES:
        return False
    forms, lengths = zip(*((clip.form, len(clip)) for clip in map(_clip, _opened(_stamps_of(files.values())))))
    # With hidden frames, a row's index is not the number of its frame anyway.
    if len({form._replace(delay=0) for form in forms}) > 1 or sum(lengths) != steps:
        return False
    form = max(forms, key=lambda own: own.delay)
    with outputs.seekable(_layouts.numbered(LAYOUTS["3.0"].video, 0, camera)) as path, open(path, "wb") as target:
        muxer = _clips.Muxer(target, _encoding.rate_of(fps))
        for source in _opened(_stamps_of(files.values())):
            muxer.add(dataclasses.replace(_clip(source), form=form))
        muxer.close()
    return True


def _episode_rows(folder: str, parts: Sequence[Part]) -> Iterator[Any]:
    """A part that was published before has no table of its own, and its rows are in the dataset's."""

    def own_table(part: Part) -> StoredFile | None:
        return part.files.get(_layouts.numbered(EPISODE_TABLE, part.place.serial))

    for are_published, group in itertools.groupby(parts, lambda part: own_table(part) is None):
        own = list(group)
        if are_published:  # They stand where they stood.
            first = own[0].place.first_episode
            yield from published_rows(folder, range(first, first + sum(part.episodes for part in own)))
            continue
        for source in _opened(_stamps_of(filter(None, map(own_table, own)))):
            file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
            batches = file.iter_batches(_parts.GROUP_EPISODES, use_threads=False)
            yield from (pa.Table.from_batches([batch]) for batch in batches)


def published_rows(folder: str, episodes: range, is_wanted: Callable[[str], bool] = bool) -> Iterator[Any]:
    """Some rows and columns of a dataset's table of episodes, a row group at a time."""
    location, first = _files.join(folder, _layouts.numbered(EPISODE_TABLE, 0)), 0
    with about(location):
        for source in _opened([Stamp.unread(location, _files.entry(location))]):
            file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
            places = [place for place, path in enumerate(file.reader.column_paths) if is_wanted(path[0])]
            for number in range(file.num_row_groups):
                count = file.metadata.row_group(number).num_rows
                start, stop, first = max(episodes.start - first, 0), min(episodes.stop - first, count), first + count
                if start < stop:
                    yield file.reader.read_row_group(number, places, use_threads=False).slice(start, stop - start)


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
