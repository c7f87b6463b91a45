"""Looks for what breaks LeRobot datasets in practice. It reads every row and every packet, and decodes no frame."""

from collections.abc import Iterator, Sequence

import numpy as np

from beam_envlog._formats._segment import LostSegment, Segment
from beam_envlog._formats.lerobot import _layouts, _meta
from beam_envlog._formats.lerobot._features import TASK_INDEX, TIMESTAMP
from beam_envlog._formats.lerobot._reading import DataFile
from beam_envlog._system import _files
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError

_TOLERANCE = 1e-4  # LeRobot's loader allows a frame to be this many seconds off.


def problems(folder: str, segments: Sequence[Segment]) -> Iterator[str]:
    info, name = _meta.read_info(folder), _files.shown(_files.join(folder, _layouts.INFO))
    listed, tasks = (
        _meta.read_episodes(folder, info, _files.list_files(folder)),
        _meta.read_tasks(folder, _meta.is_v3(info)),
    )
    lengths = [episode.length for episode in listed]
    for key, count in {"total_episodes": len(listed), "total_frames": sum(lengths), "total_tasks": len(tasks)}.items():
        if info.get(key) != count:
            yield f"{name}: its {key} is {info.get(key)}, and the dataset lists {count:,}"
    if wrong := [(place, episode.number) for place, episode in enumerate(listed) if episode.number != place]:
        yield (
            f"{_files.shown(folder)}: its episodes have a gap or a repeat: {wrong[0][1]} stands where "
            f"{wrong[0][0]} should"
        )
    first_rows = iter(np.cumsum([0, *lengths]).tolist())
    for segment in segments:
        for number, first_row in zip(range(segment.num_episodes), first_rows):
            if isinstance(segment, LostSegment):
                yield f"{_files.shown(segment.location)}: missing"
            elif isinstance(segment, DataFile) and segment.episodes[number].length:
                yield from _of_episode(segment, number, first_row)


def _of_episode(segment: DataFile, number: int, first_row: int) -> Iterator[str]:
    dataset, episode = segment.dataset, segment.episodes[number]
    place, rows = f"{_files.shown(segment.location)}: episode {episode.number}", np.arange(episode.length)
    stored = {key for key, field in dataset.fields.items() if field.dtype != VIDEO}
    try:
        columns = segment.read_columns(
            number, number + 1, sorted(stored | {TIMESTAMP, TASK_INDEX, "frame_index", "index"})
        )
    except DamageError as error:
        yield str(error)
        return
    for key, first in (("frame_index", 0), ("index", first_row)):
        if not np.array_equal(columns[key], first + rows):
            yield f"{place}: its {key} does not count up from {first:,}"
    if unknown := set(columns[TASK_INDEX].tolist()) - dataset.tasks().keys():
        yield f"{place}: it has the task {min(unknown)}, which the dataset does not list"
    if not (miss := np.abs(np.diff(columns[TIMESTAMP].astype(float)) - 1 / dataset.fps).max(initial=0)) <= _TOLERANCE:
        yield f"{place}: its timestamps are up to {miss:.4f} s from 1/fps apart, and LeRobot allows {_TOLERANCE}"
    for key, (path, _) in episode.videos.items():
        try:
            ((_, _, miss),) = segment.clips(number, number + 1, key, [columns[TIMESTAMP]])
        except DamageError as error:
            yield str(error)
        else:
            if miss > _TOLERANCE:
                video = _files.shown(_files.join(dataset.folder, path))
                yield f"{video}: its frames of episode {episode.number} are up to {miss:.4f} s from their timestamps"
