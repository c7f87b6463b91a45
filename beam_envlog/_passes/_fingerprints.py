"""Numbers by which an episode is known again, whatever file it lies in and whatever it is called."""

import contextlib
import json
import zlib

import numpy as np

from beam_envlog._formats._segment import Damaged, Empty, Item
from beam_envlog._model import _identity, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._json_text import plain
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._video._frames import VideoFrame
from beam_envlog.errors import DamageError

UNKNOWN, _OF_EMPTY = 0, 1  # A damaged episode's fingerprint is unknown.


class Fingerprints:
    """Takes those of the episodes with the origins `start` to `stop`, as they are read. Pieces add up."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.values = start, np.full(stop - start, UNKNOWN, np.uint64)

    def add(self, item: Item) -> None:
        if isinstance(item, Damaged | Empty):
            self.values[item.episode_index - self.start] = _OF_EMPTY if isinstance(item, Empty) else UNKNOWN
            return
        with contextlib.suppress(DamageError):  # The job meets it again, unless a filter drops the episode unread.
            for run in item.load().runs():
                np.add.at(self.values, run.fact("origin") - self.start, _of_run(run))


def _of_run(run: Block) -> Array:
    columns = _tree.map_paths(lambda path, column: _stable(path, column, run.legend), run.columns)
    texts = []
    for digest, metadata in zip(_identity.step_digests(run.with_columns(columns)), run.values("metadata")):
        stable = _tree.map_paths(lambda path, value: _stable(path, value, run.legend), metadata, (METADATA,))
        texts.append(digest.hex() + json.dumps(plain(stable)))
    return _identity.hash_names(texts)


def _stable(path: _tree.Path, value: Array, legend: Legend) -> Array:
    """A label's number depends on the other sources of a job, and a video need not be decoded to be known."""
    if (labels := legend.note(_tree.name_of(path)).labels) and np.asarray(value).dtype.kind in "iu":
        known = (0 <= value) & (value < len(labels))  # noqa: SIM300
        hashes = _identity.hash_names(list(labels)).view(np.int64)
        return np.asarray(np.where(known, hashes[np.where(known, value, 0)], np.asarray(value, np.int64)))
    if isinstance(value, np.ndarray) and value.dtype == object and value.size and isinstance(value.flat[0], VideoFrame):
        places = {clip: np.argsort(clip.frames) for clip in {frame.clip for frame in value}}
        return np.array([zlib.crc32(frame.clip.packet_bytes(places[frame.clip][frame.number])) for frame in value])
    return value
