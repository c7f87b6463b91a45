"""Gives keys to the episodes of sources that store none, whichever of their fields are read."""

import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import cachetools

from beam_envlog._formats._abilities import declared_cameras, may_grow
from beam_envlog._formats._segment import ReadOptions, Segment
from beam_envlog._formats._segment_reading import read_episodes
from beam_envlog._model import _episode_keys, _facts, _roles, _tree
from beam_envlog._model._block import Block
from beam_envlog.errors import DamageError, UsageError

Span = tuple[Segment, int, int, int]  # A segment comes with the index of its episode 0, a start and a stop.
_MOST_ROWS_LOOKED_AT = 64


class _Fields(NamedTuple):
    ignored: frozenset[str]  # These are the pictures and groups of them that no key needs.
    has_numbers: bool
    pictures: frozenset[str]  # These hold nothing but pictures.


def keyed(bundle: Sequence[Span], options: ReadOptions, block: Block) -> Block:
    """A key does not depend on how its episode is read. Where that has left something out, it is read again."""
    is_cut = may_grow(bundle[0][0]) and (block.fact("first_step") != _facts.WHOLE).any()
    if options.fields is None and not options.unused and options.alignment == "rlds" and not is_cut:
        return _episode_keys.keyed(block)
    as_read, origins = _episode_keys.keyed(block).fact("key"), block.fact("origin")

    def take() -> list[str]:
        try:
            ignored, hashed, _ = _fields_of(bundle[0][0])
            if (
                options.fields is None
                and options.alignment == "rlds"
                and not is_cut
                and ignored.issuperset(options.unused)
            ):
                return list(_facts.taken_keys(as_read).tolist())
            whole = ReadOptions(
                unused=tuple(sorted(ignored)) if hashed else (), max_episode_steps=options.max_episode_steps
            )
            return _keys_read_again(tuple(bundle), whole, tuple(origins.tolist()))
        except (DamageError, UsageError):  # A field is left out because it cannot be read.
            return list(_facts.taken_keys(as_read).tolist())

    return _episode_keys.pending(block, take)


@cachetools.cached(
    cachetools.LRUCache(64), key=lambda segment: (segment.source_name, segment.legend), lock=threading.Lock()
)
def _fields_of(segment: Segment) -> _Fields:
    """It goes by a source's first episode."""
    cameras = tuple(map(_tree.name_of, declared_cameras(segment)))
    items = read_episodes(segment, 0, 1, 0, ReadOptions(unused=cameras, max_episode_steps=_MOST_ROWS_LOOKED_AT))
    columns = next((item.columns for item in items if isinstance(item, Block)), {})
    leaves = list(_tree.leaves(columns))
    hashed = [_tree.name_of(path) for path, column in leaves if _episode_keys.is_hashed(path, column, segment.legend)]
    paths = [
        *declared_cameras(segment),
        *(path for path, own in leaves if _roles.has_shape_of_picture(getattr(own[0], "shape", ()))),
    ]
    names = {_tree.name_of(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}
    others = [_tree.name_of(path) for path, _ in leaves if path not in paths]
    ignored, pictures = (frozenset(name for name in names if not _tree.overlaps(name, own)) for own in (hashed, others))
    return _Fields(ignored, bool(hashed), pictures)


def pictures_of(segment: Segment) -> tuple[str, ...]:
    """The fields and groups that can stay unread, if keys and all else but pictures are wanted."""
    try:
        fields = _fields_of(segment)
    except (DamageError, UsageError):
        return ()
    return tuple(sorted(fields.pictures)) if fields.has_numbers else ()


@cachetools.cached(cachetools.LRUCache(2), lock=threading.Lock())  # Each piece of a long episode asks for the same.
def _keys_read_again(bundle: tuple[Span, ...], options: ReadOptions, origins: tuple[int, ...]) -> list[str]:
    found: dict[int, str] = {}
    for segment, first_index, start, stop in bundle:
        numbers = [origin - first_index for origin in origins if start <= origin - first_index < stop]
        items = read_episodes(segment, min(numbers), max(numbers) + 1, first_index, options) if numbers else ()
        blocks = (item for item in items if isinstance(item, Block))
        for origin, own in itertools.groupby(blocks, lambda block: int(block.fact("origin")[0])):
            if len(first := next(own)) > 1:
                found |= zip(first.values("origin"), _episode_keys.as_it_is(first))
            else:
                found[origin] = _episode_keys.of_pieces(itertools.chain([first], own))  # noqa: B031
    return [found[origin] for origin in origins]
