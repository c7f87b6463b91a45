"""Turns what a user asks of each sample into fields, by a look at the first episode of each source."""

import dataclasses
import itertools
import operator
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._model import _columns, _images, _roles, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._picture_layout import PictureField, white_of
from beam_envlog._model._tasks import TASK
from beam_envlog._passes import _preview
from beam_envlog._passes._loop import uncounted
from beam_envlog._system._limits import MAX_WINDOW_ROWS
from beam_envlog.errors import DamageError, UsageError, _suggestion
from beam_envlog.operations._editing._describing import SetRoles

Request = Mapping[str, int | Iterable[int]] | Iterable[str]
EPISODE_INDEX, STEP_INDEX, PAD_SUFFIX = "episode_index", "step_index", "_is_pad"
_SMALL_ROW_BYTES = 4096
_CACHE_BYTES, _CACHE_BYTES_WITH_PICTURES = 1 << 30, 96 << 20
_SEARCH_BYTES = 256 << 20
_TRIED_EPISODES = 500


class AskedField(NamedTuple):
    name: str
    offsets: Array  # A single number, without an axis, gives the samples no axis either.
    picture: PictureField | None
    is_kept: bool  # Otherwise it is too large for that, and each sample reads it from its source.
    dtype: np.dtype[Any] | None  # A field of numbers of one shape has the type of a whole row here.
    stored_frame: np.dtype[Any] | None = None  # A field of pictures has the type and shape of its first here.


class Fields(NamedTuple):
    each: tuple[AskedField, ...]
    options: ReadOptions  # These read the kept ones.
    asked: tuple[str, ...]  # These are the user's names, of groups too.
    cache_bytes: int
    warnings: list[str]


class _Seen(NamedTuple):
    """What one episode of a source has in one field."""

    source: str
    episode: int
    value: Any
    dtype: np.dtype[Any] | None
    row_bytes: int
    picture: PictureField | None
    is_plain: bool  # Its role is said to be none.


def columns_by_name(run: Block, with_task: bool) -> dict[str, Array]:
    """`task` is the task wherever the source keeps that, unless it has a field of that name."""
    tree = run.columns
    columns = {name: _tree.get(tree, path) for path, name in _tree.column_names(tree).items()}
    if with_task and TASK not in tree and any((tasks := _tasks.tasks_of(run)).places):
        columns[TASK] = tasks.by_row
    return columns


def reading(options: ReadOptions, names: Iterable[str]) -> ReadOptions:
    """Whether an episode has `next_observation` at all depends on all of it, and on all of `observation`."""
    stored = [name.rpartition("~")[0] or name for name in names] + list(names)
    twins = ["observation", FOLLOWING] if any(_tree.is_within(name, [FOLLOWING]) for name in stored) else []
    return dataclasses.replace(options, fields=tuple(dict.fromkeys([*stored, *twins])))


def resolve(
    request: Request,
    episodes: EpisodeRange,
    options: ReadOptions,
    cache_bytes: int | None,
    uneven: tuple[str, ...],
    resizes: bool,
    roles: Sequence[SetRoles],
) -> Fields:
    asked = _offsets_by_name(request)
    seen, task_fields = _look(episodes, options, tuple(asked), roles)
    pictures = {name: picture for name, own in seen.items() if (picture := _picture(own))}
    _check_sources(seen, pictures, uneven, resizes)
    if cache_bytes is None:
        cache_bytes = _CACHE_BYTES_WITH_PICTURES if pictures else _CACHE_BYTES
    encoded = {name for name, own in seen.items() if any(isinstance(s.value, _images.EncodedImage) for s in own)}
    large = encoded | {name for name, own in seen.items() if max(s.row_bytes for s in own) > _SMALL_ROW_BYTES}
    slowness = {name: _slowness(episodes, name, seen[name]) for name in large}
    if 2 * episodes.decoded_bytes <= cache_bytes:
        large = {name for name in encoded if None not in slowness[name].values()}

    fields = []
    for name, own in seen.items():
        offsets = asked[max((group for group in asked if _is_in(name, group)), key=len)]
        dtype = None if name in large else own[0].dtype
        fields.append(AskedField(name, offsets, pictures.get(name), name not in large, dtype, _stored_frame(own)))
    _check_names(fields)
    kept = dataclasses.replace(
        reading(options, [*asked, *task_fields]), unused=tuple(sorted(large)), located=tuple(sorted(large))
    )
    notes = list(itertools.islice(_advice(seen, slowness, large), 1))
    return Fields(tuple(fields), kept, tuple(asked), cache_bytes, notes)


def _picture(seen: Sequence[_Seen]) -> PictureField | None:
    """What is depth in any source is blended in none."""
    return max((own.picture for own in seen if own.picture), key=lambda picture: picture.is_depth, default=None)


def _stored_frame(seen: Sequence[_Seen]) -> np.dtype[Any] | None:
    values = (own.value for own in seen if own.picture and own.picture.layout(own.value))
    return next((np.dtype((value.dtype, value.shape)) for value in values), None)


def _is_in(name: str, group: str) -> bool:
    return _tree.is_within(name, [group])


def _offsets_by_name(request: Request) -> dict[str, Array]:
    stated = request if isinstance(request, Mapping) else dict.fromkeys(_tree.as_names(request), 0)
    if not stated:
        raise UsageError('No field is named. Give each with its offsets, as in {"observation": 0, "action": range(8)}.')
    return {str(name): _offsets(name, offsets) for name, offsets in stated.items()}


def _offsets(name: str, stated: Any) -> Array:
    has_axis = isinstance(stated, Iterable) and getattr(stated, "ndim", 1) > 0
    try:
        rows = list(map(operator.index, itertools.islice(stated if has_axis else [stated], MAX_WINDOW_ROWS + 1)))
    except TypeError:
        raise UsageError(
            f"The offsets of {name} are whole numbers of rows, such as 0 or [-1, 0], not {stated!r}. For seconds, "
            "multiply by the rate and round."
        ) from None
    if not 0 < len(rows) <= MAX_WINDOW_ROWS or max(map(abs, rows)) > MAX_WINDOW_ROWS:
        raise UsageError(f"{name} needs from 1 to {MAX_WINDOW_ROWS:,} offsets, and none may be further away than that.")
    return np.array(rows if has_axis else rows[0], np.int64)


def _look(
    episodes: EpisodeRange, options: ReadOptions, asked: tuple[str, ...], roles: Sequence[SetRoles]
) -> tuple[dict[str, list[_Seen]], list[str]]:
    """What is seen of each field that is asked for, and the other fields that may hold the task."""
    seen: dict[str, list[_Seen]] = {}
    task_fields: list[str] = []
    # Damage is left for the samples that it touches.
    whole = dataclasses.replace(options, skip_damaged=True)
    narrow = whole if options.fields else reading(whole, asked)

    def note(source: str, blocks: Iterable[Block]) -> None:
        described = (own for block in blocks for own in uncounted(roles, [block], episodes.listing_of(block)))
        for run in (run for block in described for run in block.runs()):
            task_fields.extend(name for name, _ in _tasks.candidates(run.columns) if TASK in asked)
            pictures = {own.name: own for own in _roles.pictures(run.legend, run.columns).values()}
            for name, column in columns_by_name(run, TASK in asked).items():
                if _tree.is_within(name, asked):
                    dtype = None if column.dtype == object else np.dtype((column.dtype, column.shape[1:]))
                    size, value = _columns.size_in_bytes(column) // len(column), _images.first_value(column)
                    role = pictures.get(name), run.legend.note(name).role == _roles.NONE
                    seen.setdefault(name, []).append(_Seen(source, run.values("index")[0], value, dtype, size, *role))

    def blocks(part: EpisodeRange, own: ReadOptions) -> Iterator[Block]:
        return _preview.sample_blocks(part, own, _SEARCH_BYTES)[0]

    def missing() -> list[str]:
        return [group for group in asked if not any(_is_in(name, group) for name in seen)]

    for source, part in _preview.tried_sources(episodes):
        first = _first_whole(part, narrow)
        lacks_task = TASK in asked and not any(TASK in run.columns for block in first for run in block.runs())
        note(source, (_first_whole(part, whole) or first) if first and lacks_task else first)
    further = blocks(episodes, narrow)
    while missing() and (block := next(further, None)):
        note("", [block])
    if missing():
        if not options.skip_damaged and not _first_whole(episodes, narrow):
            for block in itertools.islice(blocks(episodes, dataclasses.replace(narrow, skip_damaged=False)), 1):
                block.load()  # No episode is whole, so this raises with the cause.
        raise _unknown(missing()[0], episodes, whole)
    return seen, task_fields


def _first_whole(episodes: EpisodeRange, options: ReadOptions) -> list[Block]:
    """The first episode that has steps and no damage, if there is one. Of very many, some from all over are tried."""
    for index in episodes.indices()[:: max(1, episodes.count // _TRIED_EPISODES)].tolist():
        if block := next(_preview.sample_blocks(episodes.part(index, index + 1), options, _SEARCH_BYTES)[0], None):
            return [block]
    return []


def _unknown(name: str, episodes: EpisodeRange, options: ReadOptions) -> UsageError:
    first = itertools.islice(_preview.sample_blocks(episodes, options, _SEARCH_BYTES)[0], 2)
    known = {known for block in first for tree in block.trees for known in _tree.all_names(tree)}
    hint = _suggestion(name, known)
    if _is_in(name, FOLLOWING):
        hint = 'The next observation is that of the next row: ask for {"observation": [0, 1]}.'
    return UsageError(f"No episode that was tried has the field {name!r}. {hint}")


def _check_names(fields: Sequence[AskedField]) -> None:
    added = {EPISODE_INDEX, STEP_INDEX, *(field.name + PAD_SUFFIX for field in fields if field.offsets.ndim)}
    if clashes := added.intersection(field.name for field in fields):
        raise UsageError(f"Each sample gets {min(clashes)}, and the data has a field of that name too. Leave it out.")


def _slowness(episodes: EpisodeRange, name: str, seen: Sequence[_Seen]) -> dict[str, str | None]:
    """For each source, what its locator says, or None if it has none."""
    found: dict[str, str | None] = {}
    for own in seen:
        try:
            locator = episodes.locators(np.array([own.episode]), (name,))[0].get(name)
        except DamageError:
            continue
        found[own.source] = locator.slowness if locator else None
    return found


def _advice(
    seen: Mapping[str, Sequence[_Seen]], slowness: Mapping[str, Mapping[str, str | None]], large: set[str]
) -> Iterator[str]:
    for name in sorted(large):
        for source, cause in slowness[name].items():
            if cause != "":
                is_raw = cause is None and _fits_a_file(seen[name][0])
                flags = "--images jpeg --format lerobot --video copy" if cause else "--format tfrecord"
                cause = cause or "it cannot be read without many of its neighbours, and is too large for `cache_bytes=`"
                yield (
                    f"Samples of {name} are slow, as {cause}. This writes a copy from which they are fast: "
                    f"beam-envlog convert {shlex.quote(source or 'SOURCE')} -o OUT {'--images png ' * is_raw}{flags}"
                )


def _fits_a_file(seen: _Seen) -> bool:
    """Whether it is a raw picture that a file would give back as it is."""
    is_raw = seen.picture is not None and isinstance(seen.value, np.ndarray)
    return is_raw and _images.can_encode(seen.value.shape, seen.value.dtype)


def _check_sources(
    seen: Mapping[str, Sequence[_Seen]], pictures: Mapping[str, PictureField], uneven: Sequence[str], resizes: bool
) -> None:
    """Every source must have each field in one shape, unless it is among the `uneven` ones."""
    for group in uneven:
        if not any(_is_in(name, group) for name in seen):
            raise UsageError(f"`uneven={group!r}` is none of the fields that are asked for. {_suggestion(group, seen)}")
    sources = {own.source for every in seen.values() for own in every} - {""}
    for name, every in seen.items():
        for own in (own for own in every if own.is_plain and name in pictures and resizes):
            raise UsageError(
                f"{own.source}: {name} has the role none, and in another source it holds pictures, which `size=` "
                "resizes. Convert them to one role."
            )
        if _tree.is_within(name, uneven):
            continue
        having = {own.source for own in every}
        if "" not in having and (lacking := sources - having):
            raise UsageError(
                f"{min(lacking)}: its first episode has no {name}, and {min(having)} has. Ask only for what all "
                f"sources have, or give `uneven={name!r}` to get None where it is missing."
            )
        if name in pictures:
            _check_brightness(pictures[name], every)
            shapes = {
                _axes(pictures[name], own.value, resizes): own.source for own in every if hasattr(own.value, "shape")
            }
        else:
            shapes = {own.dtype.shape: own.source for own in every if own.dtype}
        if len(shapes) > 1:
            listed = ", ".join(f"[{', '.join(map(str, shape))}] in {source}" for shape, source in shapes.items())
            remedy = "Give `size=`" if name in pictures and not resizes else "Convert them to one shape"
            raise UsageError(
                f"{name} has the {'channels' if name in pictures and resizes else 'shapes'} {listed}. {remedy}, or "
                f"give `uneven={name!r}` to get batches of objects."
            )


def _axes(picture: PictureField, value: Any, resizes: bool) -> tuple[int | str, ...]:
    """Those that must be alike in all sources."""
    if not resizes or not (layout := picture.layout(value)):
        return tuple(value.shape)
    return (*layout.before, "H", "W", *layout.after) if layout.before else layout.after


def _check_brightness(picture: PictureField, seen: Sequence[_Seen]) -> None:
    """A batch would hold both as floats. A black frame says nothing of its scale."""
    whites = {
        255 if own.value.dtype == "uint8" else white_of(own.value): own.source
        for own in seen
        if own.picture and (own.value.dtype == "uint8" or (isinstance(own.value, np.ndarray) and own.value.any()))
    }
    if not picture.is_depth and 1 in whites and 255 in whites:
        raise UsageError(
            f"{picture.name} goes up to 1 in {whites[1]}, and up to 255 in {whites[255]}. Convert them to one scale."
        )
