"""Finds each episode's frames. Rows cannot settle that, so each claim is held against its neighbours and the files."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from beam_envlog._formats.lerobot import _layouts
from beam_envlog._formats.lerobot.reading import _meta
from beam_envlog._formats.lerobot.reading._findings import Findings
from beam_envlog._formats.lerobot.reading._meta import VideoClaim
from beam_envlog._formats.lerobot.reading._placing_rows import Placed
from beam_envlog._system.stores._store import FileInfo

_NO_CLAIM = VideoClaim(None, None, None)


class VideoSpan(NamedTuple):
    """Where an episode's frames of one camera are."""

    path: str
    start: float = 0
    frames: int | None = None  # This is None where the whole file is the episode's.
    damage: str | None = None  # If it has any, `path` is the file to blame.


def place_videos(
    episodes: Sequence[Placed],
    cameras: Sequence[str],
    info: Mapping[str, Any],
    fps: float,
    files: Mapping[str, FileInfo],
    findings: Findings,
) -> list[dict[str, VideoSpan]]:
    """For each episode, by camera."""
    if not cameras:
        return [{}] * len(episodes)
    if _meta.is_v3(info):
        by_camera = {key: _Timeline(key, episodes, fps, files, findings).spans() for key in cameras}
    else:
        by_camera = {key: _of_single_files(key, episodes, info, files, findings) for key in cameras}
    # Only a wrong template gives two cameras one file, or in v2 two episodes.
    users: dict[str, set[object]] = {}
    for key, spans in by_camera.items():
        for episode, span in zip(episodes, spans):
            if not span.damage:
                users.setdefault(span.path, set()).add(key if _meta.is_v3(info) else (key, episode.number))
    shared = VideoSpan(_layouts.INFO, damage="its video_path gives several videos the same file")
    return [
        {key: shared if len(users.get(spans[n].path, ())) > 1 else spans[n] for key, spans in by_camera.items()}
        for n in range(len(episodes))
    ]


def _of_single_files(
    key: str, episodes: Sequence[Placed], info: Mapping[str, Any], files: Mapping[str, FileInfo], findings: Findings
) -> list[VideoSpan]:
    """A file that is not in its place is known by its camera's folder and its episode's number."""
    by_name: dict[str, list[str]] | None = None
    spans = []
    for number, claim, *_ in episodes:
        path = claim.videos.get(key, _NO_CLAIM).path if claim.number == number else None
        path = path or _layouts.numbered(info["video_path"], number, key)
        if path not in files:
            if by_name is None:
                by_name = {}
                for other in (other for other in files if f"/{key}/" in other):
                    by_name.setdefault(posixpath.basename(other), []).append(other)
            if len(found := by_name.get(f"episode_{number:06d}.mp4", [])) == 1:
                findings.add(_layouts.INFO, f"it puts a video at {path}, and it is at {found[0]}, which is read.", key)
                path = found[0]
        spans.append(VideoSpan(path))
    return spans


class _Timeline:
    """The episodes of a v3.0 file follow each other without a gap, so each time is stated up to three times."""

    def __init__(
        self, key: str, episodes: Sequence[Placed], fps: float, files: Mapping[str, FileInfo], findings: Findings
    ) -> None:
        self._key, self._episodes, self._fps, self._files, self._findings = key, episodes, fps, files, findings
        self._claims = [episode.claim.videos.get(key, _NO_CLAIM) for episode in episodes]

    def spans(self) -> list[VideoSpan]:
        spans = list(map(self._span, range(len(self._claims))))
        if doubted := self._overlapping(spans) | {
            n for n, own in enumerate(self._claims) if own.path not in self._files
        }:
            self._mend_files(doubted)
            spans = list(map(self._span, range(len(self._claims))))
        overlapping = self._overlapping(spans)
        # An episode that a neighbour in the list joins on to has a witness, and an intruder has none.
        witnessed = (
            [span if self._has_witness(n) else VideoSpan("") for n, span in enumerate(spans)] if overlapping else []
        )
        contested = self._overlapping(witnessed)
        for n in overlapping:
            if n in contested or not self._has_witness(n):
                spans[n] = self._blamed(n, "frames that it also gives to another episode")
        return spans

    def _is_at(self, time: float | None, other: float | None) -> bool:
        return time is not None and other is not None and abs(time - other) * self._fps < 0.5

    def _joins_on(self, n: int) -> bool:
        """Whether the next episode starts where this one ends, whichever files they name."""
        if not 0 <= n < len(self._claims) - 1 or self._episodes[n + 1].number != self._episodes[n].number + 1:
            return False
        return self._is_at(self._claims[n].end, self._claims[n + 1].start)

    def _has_witness(self, n: int) -> bool:
        path = self._claims[n].path
        return any(self._joins_on(min(n, m)) and self._claims[m].path == path for m in (n - 1, n + 1))

    def _overlapping(self, spans: Sequence[VideoSpan]) -> set[int]:
        order = sorted((n for n, span in enumerate(spans) if span.frames), key=lambda n: spans[n][:2])
        found: set[int] = set()
        for _, members in itertools.groupby(order, lambda n: spans[n].path):
            reach, furthest = -1.0, -1
            for n in members:
                first = spans[n].start * self._fps
                if first < reach - 0.5:
                    found |= {n, furthest}
                if (end := first + (spans[n].frames or 0)) > reach:
                    reach, furthest = end, n
        return found

    def _mend_files(self, doubted: set[int]) -> None:
        """Episodes whose times run on are in one file. It is the one that those of them which are not doubted name."""
        starts = [n for n in range(len(self._claims)) if not self._joins_on(n - 1)]
        for start, stop in itertools.pairwise([*starts, len(self._claims)]):
            named = Counter(self._claims[n].path for n in range(start, stop) if n not in doubted)
            for n in range(start, stop) if len(named) == 1 else ():
                if (own := self._claims[n]).path not in named:
                    self._claims[n] = own._replace(path=next(iter(named)))
                    self._note(n, "file", f"the file {own.path}, and its neighbours are in {self._claims[n].path}")

    def _note(self, n: int, kind: str, text: str) -> None:
        number, claim, *_ = self._episodes[n]
        self._findings.add(claim.table, f"it gives episode {number}'s {self._key} {text}.", f"{self._key} {kind}")

    def _blamed(self, n: int, what: str) -> VideoSpan:
        number, claim, *_ = self._episodes[n]
        return VideoSpan(claim.table, damage=f"it gives episode {number}'s {self._key} {what}")

    def _span(self, n: int) -> VideoSpan:
        (path, start, end), length = self._claims[n], self._episodes[n].rows.length
        if path is None:
            return self._blamed(n, "no file")
        duration = length / self._fps
        if start is not None and (self._is_at(start + duration, end) or self._episodes[n].damage):
            return VideoSpan(path, start, 0 if self._episodes[n].damage else length)
        before, after = (self._claims[m] if 0 <= m < len(self._claims) else _NO_CLAIM for m in (n - 1, n + 1))
        earliest, latest = before.end if before.path == path else 0.0, after.start if after.path == path else None
        times = f"the seconds {start} to {end} for {length:,} rows"
        if start is not None and self._is_at(start, earliest):
            # The start is right. The next episode's start, or else its own end, says how many frames it has.
            is_long_enough = latest is None or latest - start > duration - 0.5 / self._fps
            if not is_long_enough:
                frames = round(((latest or 0) - start) * self._fps)
                cause = (
                    f"the video is too short: episode {self._episodes[n].number} has {frames:,} frames for {length:,} "
                    "rows"
                )
                return VideoSpan(path, damage=cause) if self._is_at(end, latest) else self._blamed(n, times)
            self._note(n, "end", f"{times}. Its frames are read from that start")
            limit = latest if latest is not None else max(end or 0, start + duration)
            return VideoSpan(path, start, round((limit - start) * self._fps))
        if earliest is not None and self._is_at(earliest + duration, end):
            self._note(n, "start", f"{times}. Its frames are read from second {earliest:g}, where they must start")
            return VideoSpan(path, earliest, length)
        return self._blamed(n, times)
