"""One writing of one dataset, and the small records that its stages pass on."""

import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._format import Format, StoredFile, Types
from beam_envlog._formats._manifest import STAGING
from beam_envlog._formats._segment import Damaged
from beam_envlog._model._batch import Batch, merge
from beam_envlog._model._columns import Array
from beam_envlog._model._types import Type
from beam_envlog._system import _files
from beam_envlog._write._options import Sharding

_LARGE_EPISODE_BYTES = 256 << 10


@dataclass(frozen=True)
class Job:
    output: str
    format: Format
    sharding: Sharding
    id: str

    @property
    def staging(self) -> str:
        return _files.join(self.output, STAGING, self.id)

    def new_staged_name(self) -> str:
        """Never the same twice, so a replayed bundle cannot write over one that counted."""
        return _files.join(self.staging, uuid.uuid4().hex)


class Keys(NamedTuple):
    """What the layout needs to know of each episode."""

    indices: Array
    first_steps: Array
    lengths: Array

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> "Keys":
        return cls.join([cls(batch.about["index"], batch.first_steps, batch.lengths) for batch in batches])

    @classmethod
    def join(cls, parts: Sequence["Keys"]) -> "Keys":
        return cls(*map(np.concatenate, zip(*parts)))

    def pack(self) -> bytes:
        table = np.stack([np.diff(self.indices, prepend=0), self.first_steps, self.lengths])
        return zlib.compress(table.astype("<i8").tobytes(), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> "Keys":
        gaps, first_steps, lengths = np.frombuffer(zlib.decompress(packed), "<i8").reshape(3, -1)
        return cls(np.cumsum(gaps), first_steps, lengths)


@dataclass(frozen=True)
class Receipt:
    """A staged run of one split's episodes, already in their final order among themselves."""

    split: str
    types: Types
    files: dict[str, StoredFile]  # by table; or the one spill file
    frames: Array | None  # for a spill, each frame's first episode and position, then the ends
    keys: bytes
    episodes: int
    steps: int
    decoded_bytes: int
    stored_bytes: float  # in the final format; an estimate for a spill


class Tally(NamedTuple):
    """Episodes that one transform did not pass on."""

    name: str
    dropped: int
    damaged: Sequence[Damaged] = ()


class Inflow(NamedTuple):
    """What is known, before the job runs, of the episodes that flow towards a writer."""

    episodes: int | None = None
    accounted: bool = False  # every transform on the way reports what it drops, and none adds episodes
    filters: Sequence[str] = ()
    logs: Sequence[dict[str, Any]] = ()
    warnings: Sequence[str] = ()
    options: dict[str, Any] | None = None


def arrange(batches: Sequence[Batch], type_: Type, sharding: Sharding) -> list[Batch]:
    """Brings episodes to one type and into their final order, copying only where that is quicker."""
    order = sharding.order(*Keys.of(batches)[:2])
    if (np.diff(order) == 1).all() and len(batches) <= 16:
        return [batch.conformed(type_) for batch in batches]
    if sum(batch.nbytes for batch in batches) < _LARGE_EPISODE_BYTES * len(order):
        return [merge(batches, type_).take(order)]
    singles = [batch.slice(slot, slot + 1) for batch in batches for slot in range(len(batch))]
    return [singles[place].conformed(type_) for place in order]
