"""Turns what a user asks of each sample into fields, by a look at the first episode of each source."""

import dataclasses
import itertools
import operator
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._segment import ReadOptions
from beam_envlog._formats._shared._transitions import FOLLOWING
from beam_envlog._model import _columns, _images, _roles, _stand_ins, _tasks, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import METADATA
from beam_envlog._model._picture_layout import PictureField, white_of
from beam_envlog._model._tasks import TASK
from beam_envlog._passes import _depths, _preview
from beam_envlog._passes._loop import uncounted
from beam_envlog._system._limits import MAX_WINDOW_ROWS
from beam_envlog.errors import DamageError, UsageError, _suggestion
from beam_envlog.operations._editing._describing import SetRoles

Request = Mapping[str, int | Iterable[int]] | Iterable[str]
EPISODE_INDEX, STEP_INDEX, PAD_SUFFIX = "episode_index", "step_index", "_is_pad"
SOURCE = "source"
SMALL_ROW_BYTES = 4096
_CACHE_BYTES, _CACHE_BYTES_WITH_PICTURES = 1 << 30, 96 << 20
_SEARCH_BYTES = 256 << 20
_TRIED_EPISODES = 500
NO_EPISODES = "There are no episodes to take samples from."


class Wanted(NamedTuple):
    """What a user asks of samples."""

    offsets: dict[str, Array]  # These are by the user's names, of groups too.
    cache_bytes: int | None
    uneven: tuple[str, ...]
    resizes: bool
    are_apart: bool  # Each source may mean something else by a vector.


class AskedField(NamedTuple):
    name: str
    offsets: Array  # A single number, without an axis, gives the samples no axis either.
    picture: PictureField | None
    is_kept: bool  # Otherwise it is too large for that, and each sample reads it from its source.
    dtype: np.dtype[Any] | None  # A field of numbers of one shape has the type of a whole row here.
    stored_frame: np.dtype[Any] | None = None  # A field of pictures has the type and shape of its first here.
    is_even: bool = True  # As far as is known, every row has a value, and all are alike.


class SlowField(NamedTuple):
    name: str
    brings_neighbours: bool  # Then it is fast after all, if its decoded frames are kept.
    advice: str


class Fields(NamedTuple):
    each: tuple[AskedField, ...]
    options: ReadOptions  # These read the kept ones.
    asked: tuple[str, ...]  # These are the user's names, of groups too.
    cache_bytes: int
    slow: list[SlowField]


class Seen(NamedTuple):
    """What one episode of a source has in one field."""

    source: str
    episode: int
    value: Any
    dtype: np.dtype[Any] | None
    row_bytes: int
    picture: PictureField | None
    is_plain: bool  # Its role is said to be none.
    is_even: bool
    stored: str | None  # For stand-ins, this is the stored field that they are for. It is empty for zeros.


def columns_by_name(run: Block, asked: Collection[str]) -> dict[str, Array]:
    """With the task, wherever the source keeps that, the source and metadata, unless fields have those names."""
    tree = run.columns
    columns = {name: _tree.get(tree, path) for path, name in _tree.column_names(tree).items()}
    if TASK in asked and TASK not in tree and any((tasks := _tasks.tasks_of(run)).places):
        columns[TASK] = tasks.by_row
    if SOURCE in asked and SOURCE not in tree:
        columns[SOURCE] = run.by_row(run.fact("source"))
    for name in (name for name in asked if _is_in(name, METADATA) and not _tree.find(tree, name)):
        holders = ({METADATA: own} for own in run.values("metadata"))
        values = [_tree.get(own, path) if (path := _tree.find(own, name)) else None for own in holders]
        for path, column in _tree.leaves(_columns.from_values(values), (name,)):
            columns.setdefault(_tree.name_of(path), run.by_row(column))
    return columns


def names_of_facts(run: Block) -> list[str]:
    return [SOURCE, *_tree.all_names({METADATA: run.values("metadata")[0]})]


def seen_in(source: str, run: Block, asked: Collection[str]) -> dict[str, Seen]:
    pictures, found = {own.name: own for own in _roles.pictures(run.legend, run.columns).values()}, {}
    for name, column in columns_by_name(run, asked).items():
        if _tree.is_within(name, asked):
            value, stand_in = _images.first_value(column), _stand_ins.first_in(column)
            is_array = column.dtype != object or (stand_in and isinstance(value, np.ndarray))
            found[name] = Seen(
                source,
                stand_in.index if stand_in else run.values("index")[0],
                value.copy() if isinstance(value, np.ndarray) and value.base is not None else value,
                np.dtype((value.dtype, value.shape)) if is_array else None,
                _columns.size_in_bytes(column) // len(column),
                pictures.get(name),
                run.legend.note(name).role == _roles.NONE,
                _columns.is_regular(column),
                stand_in.kind.form.name if stand_in else None,
            )
    return found


def reading(options: ReadOptions, names: Iterable[str]) -> ReadOptions:
    """Whether an episode has `next_observation` at all depends on all of it, and on all of `observation`."""
    stored = [name.rpartition("~")[0] or name for name in names] + list(names)
    twins = ["observation", FOLLOWING] if any(_tree.is_within(name, [FOLLOWING]) for name in stored) else []
    return dataclasses.replace(options, fields=tuple(dict.fromkeys([*stored, *twins])))


def resolve(wanted: Wanted, episodes: EpisodeRange, options: ReadOptions, roles: Sequence[SetRoles]) -> Fields:
    asked = wanted.offsets
    seen, task_fields = _look(episodes, options, tuple(asked), roles)
    cache_bytes = _checked(wanted, seen)
    encoded = {name for name, own in seen.items() if any(isinstance(s.value, _images.EncodedImage) for s in own)}
    large = encoded | {name for name, own in seen.items() if max(s.row_bytes for s in own) > SMALL_ROW_BYTES}
    slowness = {name: _slowness(episodes, name, seen[name]) for name in large}
    if 2 * episodes.decoded_bytes <= cache_bytes:
        large = {name for name in encoded if None not in slowness[name].values()}
    kept = dataclasses.replace(
        reading(options, [*asked, *task_fields]), unused=tuple(sorted(large)), located=tuple(sorted(large))
    )
    slow = list(_advice(seen, slowness, large))
    return Fields(_each(wanted, seen, large), kept, tuple(asked), cache_bytes, slow)


def of_results(
    wanted: Wanted, seen: Mapping[str, Sequence[Seen]], episodes: EpisodeRange, options: ReadOptions
) -> tuple[Fields, bool]:
    """For what operations have given. The second value says whether the stored episodes fit the cache."""
    cache_bytes = _checked(wanted, seen)
    large = {name for name, every in seen.items() if any(own.stored is not None for own in every)}
    stored: dict[str, dict[str, Seen]] = {}
    for own in itertools.chain.from_iterable(seen.values()):
        if own.stored:
            stored.setdefault(own.stored, {}).setdefault(own.source, own)
    firsts, fits = {name: list(own.values()) for name, own in stored.items()}, 2 * episodes.decoded_bytes <= cache_bytes
    slowness = {
        name: {source: cause for source, cause in _slowness(episodes, name, own).items() if cause or not fits}
        for name, own in firsts.items()
    }
    slow = list(_advice(firsts, slowness, set(firsts)))
    return Fields(_each(wanted, seen, large), options, tuple(wanted.offsets), cache_bytes, slow), fits


def _checked(wanted: Wanted, seen: Mapping[str, Sequence[Seen]]) -> int:
    """Gives the size of the cache."""
    pictures = {name: picture for name, own in seen.items() if (picture := _picture(own))}
    _check_sources(seen, pictures, wanted.uneven, wanted.resizes)
    if wanted.resizes and not pictures:
        raise UsageError("`size=` resizes pictures, and none of the fields is one. Leave it out.")
    usual = _CACHE_BYTES_WITH_PICTURES if pictures else _CACHE_BYTES
    return usual if wanted.cache_bytes is None else wanted.cache_bytes


def _each(wanted: Wanted, seen: Mapping[str, Sequence[Seen]], large: Collection[str]) -> tuple[AskedField, ...]:
    fields, asked, uneven = [], wanted.offsets, wanted.uneven
    for name, own in seen.items():
        offsets = asked[max((group for group in asked if _is_in(name, group)), key=len)]
        dtype = None if name in large else own[0].dtype
        is_even = not _tree.is_within(name, uneven) and all(one.is_even and one.source for one in own)
        fields.append(AskedField(name, offsets, _picture(own), name not in large, dtype, _stored_frame(own), is_even))
    _check_names(fields)
    return tuple(fields)


def _picture(seen: Sequence[Seen]) -> PictureField | None:
    """What is depth in any source is blended in none."""
    return max((own.picture for own in seen if own.picture), key=lambda picture: picture.is_depth, default=None)


def _stored_frame(seen: Sequence[Seen]) -> np.dtype[Any] | None:
    values = (own.value for own in seen if own.picture and own.picture.layout(own.value))
    return next((np.dtype((value.dtype, value.shape)) for value in values), None)


def _is_in(name: str, group: str) -> bool:
    return _tree.is_within(name, [group])


def offsets_by_name(request: Request) -> dict[str, Array]:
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
) -> tuple[dict[str, list[Seen]], list[str]]:
    """What is seen of each field that is asked for, and the other fields that may hold the task."""
    seen: dict[str, list[Seen]] = {}
    task_fields: list[str] = []
    # Damage is left for the samples that it touches.
    whole = dataclasses.replace(options, skip_damaged=True)
    narrow = whole if options.fields else reading(whole, asked)

    def note(source: str, blocks: Iterable[Block]) -> None:
        described = (own for block in blocks for own in uncounted(roles, [block], episodes.listing_of(block)))
        for run in (run for block in described for run in block.runs()):
            task_fields.extend(name for name, _ in _tasks.candidates(run.columns) if TASK in asked)
            for name, own in seen_in(source, run, asked).items():
                seen.setdefault(name, []).append(own)

    def blocks(part: EpisodeRange, own: ReadOptions) -> Iterator[Block]:
        return _preview.sample_blocks(part, own, _SEARCH_BYTES)[0]

    def missing() -> list[str]:
        return [group for group in asked if not any(_is_in(name, group) for name in seen)]

    for source, part in _preview.tried_sources(episodes):
        first = first_whole(part, narrow)
        lacks_task = TASK in asked and not any(TASK in run.columns for block in first for run in block.runs())
        note(source, (first_whole(part, whole) or first) if first and lacks_task else first)
    further = blocks(episodes, narrow)
    while missing() and (block := next(further, None)):
        note("", [block])
    if missing():
        if not options.skip_damaged and not first_whole(episodes, narrow):
            for block in itertools.islice(blocks(episodes, dataclasses.replace(narrow, skip_damaged=False)), 1):
                block.load()  # No episode is whole, so this raises with the cause.
        runs = (run for block in itertools.islice(blocks(episodes, whole), 2) for run in block.runs())
        raise unknown(
            missing()[0], {name for run in runs for name in (*_tree.all_names(run.columns), *names_of_facts(run))}
        )
    return seen, task_fields


def first_whole(episodes: EpisodeRange, options: ReadOptions) -> list[Block]:
    """The first episode that has steps and no damage, if there is one. Of very many, some from all over are tried."""
    for index in episodes.indices()[:: max(1, episodes.count // _TRIED_EPISODES)].tolist():
        if block := next(_preview.sample_blocks(episodes.part(index, index + 1), options, _SEARCH_BYTES)[0], None):
            return [block]
    return []


def unknown(name: str, known: Iterable[str]) -> UsageError:
    hint = _suggestion(name, known)
    if _is_in(name, FOLLOWING):
        hint = 'The next observation is that of the next row: ask for {"observation": [0, 1]}.'
    return UsageError(f"No episode that was tried has the field {name!r}. {hint}")


def _check_names(fields: Sequence[AskedField]) -> None:
    added = {EPISODE_INDEX, STEP_INDEX, *(field.name + PAD_SUFFIX for field in fields if field.offsets.ndim)}
    if clashes := added.intersection(field.name for field in fields):
        raise UsageError(f"Each sample gets {min(clashes)}, and the data has a field of that name too. Leave it out.")


def _slowness(episodes: EpisodeRange, name: str, seen: Sequence[Seen]) -> dict[str, str | None]:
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
    seen: Mapping[str, Sequence[Seen]], slowness: Mapping[str, Mapping[str, str | None]], large: set[str]
) -> Iterator[SlowField]:
    for name in sorted(large):
        for source, cause in slowness[name].items():
            if cause != "":
                is_raw = cause is None and _fits_a_file(seen[name][0])
                flags = "--images jpeg --format lerobot --video copy" if cause else "--format tfrecord"
                whole = "it cannot be read without many of its neighbours, and is too large for `cache_bytes=`"
                reason = f"{cause}, and not all of them can be kept within `scratch_bytes=`" if cause else whole
                advice = (
                    f"Samples of {name} are slow, as {reason}. This writes a copy from which they are fast: "
                    f"beam-envlog convert {shlex.quote(source or 'SOURCE')} -o OUT {'--images png ' * is_raw}{flags}"
                )
                yield SlowField(name, bool(cause), advice)


def _fits_a_file(seen: Seen) -> bool:
    """Whether it is a raw picture that a file would give back as it is."""
    is_raw = seen.picture is not None and isinstance(seen.value, np.ndarray)
    return is_raw and _images.can_encode(seen.value.shape, seen.value.dtype)


def _check_sources(
    seen: Mapping[str, Sequence[Seen]], pictures: Mapping[str, PictureField], uneven: Sequence[str], resizes: bool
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
        if name in pictures and pictures[name].is_depth:
            _depths.refuse(
                name, {np.dtype(own.value.dtype).name: own.source or "others" for own in every if own.picture}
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


def _check_brightness(picture: PictureField, seen: Sequence[Seen]) -> None:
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
