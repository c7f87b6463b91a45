"""Holds what a LeRobot dataset claims against its episodes: totals and splits at once, and in `verify` every frame."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_envlog._formats._segment import Damaged, LostSegment, ReadOptions, Segment
from beam_envlog._formats._segment_reading import read_episodes
from beam_envlog._formats.lerobot import _layouts
from beam_envlog._formats.lerobot._optional import TOLERANCE
from beam_envlog._formats.lerobot.reading import _meta
from beam_envlog._formats.lerobot.reading._data_file import DataFile
from beam_envlog._formats.lerobot.reading._dataset import Dataset
from beam_envlog._formats.lerobot.reading._findings import Findings
from beam_envlog._formats.lerobot.reading._placing_rows import Placed
from beam_envlog._model._legend import TIMESTAMP
from beam_envlog._system import _files
from beam_envlog._video import _clips
from beam_envlog.errors import DamageError, DataWarning


def problems(folder: str, segments: Sequence[Segment]) -> Iterator[str]:
    place, has_gap = 0, False
    first_row: int | None = 0  # It is not known past an episode whose rows are lost.
    for segment in segments:
        if isinstance(segment, LostSegment):
            yield f"{_files.shown(segment.location)}: {segment.cause}"
            first_row = None
        elif isinstance(segment, DataFile):
            for number, episode in enumerate(segment.episodes):
                if episode.number != place + number and not has_gap:
                    has_gap, cause = True, f"{episode.number} stands where {place + number} should"
                    yield f"{_files.shown(folder)}: its episodes have a gap or a repeat: {cause}"
                if episode.length:
                    yield from _in_reading(segment, number, place) or _of_episode(segment, number, first_row)
                first_row = None if first_row is None else first_row + episode.length
        place += segment.num_episodes


def _in_reading(segment: DataFile, number: int, first_index: int) -> list[str]:
    """The damage, or else the claims that reading finds to be wrong. Sound and rotation tags are no fault."""
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
        items = list(read_episodes(segment, number, number + 1, first_index, ReadOptions(skip_damaged=True)))
    flaws = [str(warning.message) for warning in caught if warning.category is DataWarning]
    return [item.cause for item in items if isinstance(item, Damaged)] or flaws


def _of_episode(segment: DataFile, number: int, first_row: int | None) -> Iterator[str]:
    """What we read rightly, and LeRobot does not."""
    dataset, episode = segment.dataset, segment.episodes[number]
    place, rows = f"{_files.shown(segment.location)}: episode {episode.number}", np.arange(episode.length)
    try:
        columns = segment.read_columns(number, number + 1, [TIMESTAMP, "frame_index", "index"])
        for key, first in (("frame_index", 0), ("index", first_row)):
            if first is not None and not np.array_equal(columns[key], first + rows):
                yield f"{place}: its {key} does not count up from {first:,}"
        times = columns[TIMESTAMP].astype(float)
        if not (miss := np.abs(np.diff(times) - 1 / dataset.fps).max(initial=0)) <= TOLERANCE:
            yield f"{place}: its timestamps are up to {miss:.4f} s from 1/fps apart, and LeRobot allows {TOLERANCE}"
        for key, span in episode.videos.items():
            with warnings.catch_warnings(action="ignore"), segment.videos.stream(key, span) as (stream, _):
                miss = _clips.cut(stream, span.start + times, dataset.fps)[2]
            if miss > TOLERANCE:
                video = _files.shown(_files.join(dataset.folder, span.path))
                yield f"{video}: its frames of episode {episode.number} are up to {miss:.4f} s from their timestamps"
    except DamageError as error:
        yield str(error)


def check(
    dataset: Dataset, info: Mapping[str, Any], placed: Sequence[Placed], splits: Mapping[str, range], findings: Findings
) -> None:
    totals = {"total_episodes": len(placed)}
    if not any(episode.damage for episode in placed):
        totals["total_frames"] = sum(episode.rows.length for episode in placed)
    with contextlib.suppress(DamageError):  # Reading reports it.
        totals["total_tasks"] = len(dataset.tasks())
    if not _meta.is_v3(info):
        chunks = math.ceil(len(placed) / (_meta.count_in(info.get("chunks_size")) or _layouts.CHUNK_FILES))
        optional = {"total_videos": len(placed) * len(_meta.cameras(info)), "total_chunks": chunks}
        totals |= {key: count for key, count in optional.items() if key in info}
    wrong = [
        f"its {key} is {info.get(key)}, and the dataset lists {count:,} {key.removeprefix('total_')}"
        for key, count in totals.items()
        if info.get(key) != count
    ]
    if wrong:
        findings.add(_layouts.INFO, f"{'; '.join(wrong)}.")
    for number, claim, *_ in placed:
        if len(splits) < 2 and not any(number in numbers for numbers in splits.values()):
            findings.add(_layouts.INFO, f"it puts episode {number} in no split. It is written to train.", "splits")
        if claim.own_table != claim.table:
            findings.add(claim.table, f"episode {number} says that it is listed in {claim.own_table}.", "own table")
    last = max((episode.number for episode in placed), default=-1)
    if beyond := [name for name, numbers in splits.items() if numbers and numbers[-1] > last]:
        findings.add(_layouts.INFO, f"its split {beyond[0]} goes on past the last episode, {last}.")
