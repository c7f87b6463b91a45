"""Reads back the parts of the dataset that a job updates, and those that it has staged in the final format."""

import functools
import uuid
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from beam_envlog._formats._format import Format
from beam_envlog._formats._manifest import MANIFEST, read_manifest
from beam_envlog._formats._range import EpisodeRange, spans_of
from beam_envlog._formats._reader import Found, Planning
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._writer import Part, WritesDirectly
from beam_envlog._formats.parquet import _sidecar
from beam_envlog._model import _episode_keys
from beam_envlog._model._block import BLOCK_BYTES, Block, group_by_size
from beam_envlog._model._columns import Array
from beam_envlog._model._schema import Schema
from beam_envlog._passes._loop import uncounted
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo
from beam_envlog._write._job import Job, Receipt

_MOST_LISTED = 4096


def part_of(receipt: Receipt) -> Part:
    assert receipt.place
    return Part(receipt.place, receipt.episodes, receipt.steps, receipt.decoded_bytes, receipt.files, receipt.summary)


def reader(job: Job, part: Part, schema: Schema, with_steps: bool) -> Callable[[int, int], Iterable[Block]]:
    """Returns a function that gives a range of the part's episodes."""
    if isinstance(job.writer, WritesDirectly):
        stored = job.writer.read_part(part, schema, with_steps)
        # A part of an earlier format version has no keys.
        return (lambda start, stop: map(_episode_keys.settled, stored(start, stop))) if with_steps else stored
    # Other writers stage no parts, so this is a published one. It is read as any dataset is, and prepared again.
    manifest = _files.entry(_files.join(job.output, MANIFEST))
    episodes, first = _planned(job.output, job.writer.format, manifest), part.place.first_episode

    def read(start: int, stop: int) -> Iterable[Block]:
        items = episodes.part(first + start, first + stop).read(ReadOptions())
        return uncounted(
            job.writer.operations(), [_episode_keys.settled(own) for own in items if isinstance(own, Block)]
        )

    return read


def as_read(job: Job, receipt: Receipt, start: int, stop: int) -> list[Block]:
    """A range of a published part's episodes, before the writer has prepared them again."""
    if isinstance(job.writer, WritesDirectly):
        return list(reader(job, part_of(receipt), receipt.schema, with_steps=True)(start, stop))
    episodes = _planned(job.output, job.writer.format, _files.entry(_files.join(job.output, MANIFEST)))
    first = part_of(receipt).place.first_episode
    return [item for item in episodes.part(first + start, first + stop).read(ReadOptions()) if isinstance(item, Block)]


@functools.lru_cache(maxsize=1)
def _planned(folder: str, format_: Format, _manifest_entry: FileInfo) -> EpisodeRange:
    """A dataset is planned once for all of its parts that move, and anew once its manifest has changed."""
    found = Found(folder, manifest=read_manifest(folder))
    source = format_.new_reader().plan(found, Planning(uuid.uuid4().hex))
    return EpisodeRange(spans_of(source.segments), source.legend)


def facts(job: Job, receipt: Receipt, name: str, slots: Array) -> Iterator[Array]:
    """One fact of the episodes in these sorted slots of a published part, a few at a time."""
    if file := receipt.files.get(_sidecar.TABLE):
        sidecar = _sidecar.Sidecar(file, receipt.schema.metadata, receipt.split, receipt.episodes, file.sha256, None)
        episode_bytes = BLOCK_BYTES / _MOST_LISTED

        def read(start: int, stop: int) -> Array:
            return sidecar.facts(start, stop)[name]
    else:
        blocks = reader(job, part_of(receipt), receipt.schema, with_steps=False)
        episode_bytes = receipt.decoded_bytes / receipt.episodes

        def read(start: int, stop: int) -> Array:
            return np.concatenate([block.fact(name) for block in blocks(start, stop)])

    for start, stop in group_by_size(np.full(receipt.episodes, episode_bytes), BLOCK_BYTES):
        if len(own := slots[slice(*slots.searchsorted([start, stop]))]):
            yield read(int(own[0]), int(own[-1]) + 1)[own - own[0]]
