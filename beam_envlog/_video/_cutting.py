"""Cuts an episode's video out of a longer one, and encodes as few of its frames as can be."""

import dataclasses
from typing import NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._video import _encoding
from beam_envlog._video._clips import Clip


class Spliced(NamedTuple):
    clip: Clip
    encoded: int  # So many of its frames were encoded again.


def run_in(numbers: Array) -> range | None:
    """The rows in which these frames follow each other, if all other rows repeat the first frame or the last."""
    moving = np.flatnonzero(gaps := np.diff(numbers))
    if not len(moving):
        return range(1)
    return range(moving[0], moving[-1] + 2) if (gaps[moving[0] : moving[-1] + 1] == 1).all() else None


def copied(source: Clip, numbers: Array, may_hide: bool) -> Clip | None:
    """A clip of these frames, if it needs no encoding. With `may_hide`, it also has those that decoding them needs."""
    if np.array_equal(numbers, np.arange(len(source))):
        return source if source.stands_alone(0) else None
    places = np.argsort(source.frames)[numbers]
    if source.is_key[places].all() and all(map(source.stands_alone, set(places.tolist()))):
        return _of_packets(source, places, np.arange(len(numbers)))
    if (np.diff(numbers) != 1).any():
        return None
    first, last = int(numbers[0]), int(numbers[-1])
    places = np.arange(key := source.key_before(first), places.max() + 1)
    if not len(places) or not source.is_key[key] or source.frames[key] > first or not source.stands_alone(key):
        return None
    places = places[source.frames[places] >= source.frames[key]]  # No frame needs one that is shown before its key.
    held = source.frames[places]
    hidden = int((held < first).sum()), int((held > last).sum())
    if any(hidden) and not may_hide:
        return None
    return dataclasses.replace(_of_packets(source, places, np.argsort(np.argsort(held))), hidden=hidden)


def spliced(source: Clip, frames: Array, may_hide: bool, fps: float) -> Spliced | None:
    """Copies the middle of a run of frames, and encodes only the ends that cannot be copied.

    It gives None unless our encoder's settings are exactly the source's, as one file cannot have two.
    """
    numbers = np.array([frame.number for frame in frames])
    if (run := run_in(numbers)) is None or not (rows := _copyable(source, numbers, run, may_hide)):
        return None
    pieces, encoded = [], 0
    for own in (range(rows.start), rows, range(rows.stop, len(numbers))):
        if not own:
            continue
        piece = copied(source, numbers[own.start : own.stop], may_hide and own is rows)
        if piece is None:
            if own is rows or not _encoding.can_match(source.form):
                return None
            piece = _encoding.encode_finely(frames[own.start : own.stop], _encoding.codec_of(source), fps)
            if piece.form._replace(delay=0) != source.form._replace(delay=0, rotation=0):
                return None
            encoded += len(own)
        pieces.append(piece)
    return Spliced(_joined(source, pieces), encoded)


def _copyable(source: Clip, numbers: Array, run: range, may_hide: bool) -> range:
    """The most rows of the run that can be copied. Frames can be hidden only at an episode's ends."""
    start, stop, offset = run.start, run.stop, run.start - int(numbers[run.start])
    if start or not may_hide:
        keys = source.frames[source.is_key] + offset
        start = int(keys[keys >= start].min(initial=stop))
    if stop < len(numbers) or not may_hide:
        # A clip can end where all packets so far hold the earliest frames.
        is_end = np.maximum.accumulate(source.frames) == np.arange(len(source))
        ends = np.flatnonzero(is_end) + 1 + offset
        stop = int(ends[ends <= stop].max(initial=start))
    return range(start, stop)


def _of_packets(source: Clip, places: Array, frames: Array) -> Clip:
    return source.with_packets([source.packet_bytes(place) for place in places.tolist()], frames, source.is_key[places])


def _joined(source: Clip, pieces: list[Clip]) -> Clip:
    firsts = np.cumsum([0, *map(len, pieces)])
    clip = source.with_packets(
        [piece.packet_bytes(place) for piece in pieces for place in range(len(piece))],
        np.concatenate([piece.frames + first for piece, first in zip(pieces, firsts)]),
        np.concatenate([piece.is_key for piece in pieces]),
    )
    return dataclasses.replace(clip, hidden=(pieces[0].hidden[0], pieces[-1].hidden[1]))
