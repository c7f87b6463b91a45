"""Lists the episodes of some sources, as a plan."""

import functools
import itertools
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from beam_envlog._formats import _registry
from beam_envlog._formats._format import Format
from beam_envlog._formats._manifest import MANIFEST, SOURCE_OPTIONS, describe_logs, with_rates
from beam_envlog._formats._range import EpisodeRange, spans_of
from beam_envlog._formats._reader import Found, Loss, Planning, Source
from beam_envlog._formats._reader_function import ReaderArgument, ReaderFunction
from beam_envlog._formats._segment import LostSegment, ReadOptions, Segment
from beam_envlog._model import _tree
from beam_envlog._model._facts import DEFAULT_SPLIT, FINAL_STEPS
from beam_envlog._model._legend import Legend
from beam_envlog._passes._plan import Plan
from beam_envlog._read import _naming, _side_files
from beam_envlog._read._discovery import Sources, discover, locations_of, matches
from beam_envlog._read._source_options import SourceOptions
from beam_envlog._system import _files
from beam_envlog._system._globs import covers
from beam_envlog.errors import _SKIP_ADVICE, DamageError, Error, UsageError, _suggestion

EpisodeSelection = range | slice | tuple[int | None, int | None] | None


def selected(
    plan: Plan, options: ReadOptions, episodes: EpisodeSelection = None, split: str | Iterable[str] | None = None
) -> Plan:
    """For the episodes that are asked for. Raises if they cannot be read in this way."""
    for source in plan.sources:
        if source.refusal:
            raise UsageError(source.refusal)
        if options.alignment == "logged" and not source.is_log:
            name = _files.shown(source.location)
            raise UsageError(f"{name}: a dataset keeps the alignment it was written in. Leave `alignment=` out.")
    indices = _indices(episodes, plan.episodes.stop)
    chosen = plan.episodes.part(indices.start, indices.stop)
    if split is not None:
        known = {span.segment.split or DEFAULT_SPLIT for span in plan.episodes.spans}
        if unknown := set(_tree.as_names(split)) - known:
            raise UsageError(f"The sources have no split {min(unknown)!r}. {_suggestion(min(unknown), known)}")
        spans = (span for span in chosen.spans if (span.segment.split or DEFAULT_SPLIT) in _tree.as_names(split))
        chosen = EpisodeRange(tuple(spans), chosen.meaning)
    for segment, first_index, *_ in () if options.skip_damaged else chosen.spans:
        if isinstance(segment, LostSegment):
            raise segment.error(first_index)
    for note in () if options.skip_damaged else plan.notes:
        if isinstance(note, Loss):
            raise DamageError(f"{note} {_SKIP_ADVICE}")
    selection = {
        "episodes": None if episodes is None else [indices.start, max(indices.start, indices.stop)],
        "split": None if split is None else sorted(_tree.as_names(split)),
    }
    return replace(plan, episodes=chosen, options=options, selection=plan.selection | selection)


def _indices(episodes: EpisodeSelection, count: int) -> range:
    if not isinstance(episodes, range | slice | tuple | None):
        raise UsageError(f"episodes is a range, a slice or (start, stop), not {episodes!r}.")
    if isinstance(episodes, range):
        episodes = slice(episodes.start, episodes.stop, episodes.step)
    chosen = episodes if isinstance(episodes, slice) else slice(*episodes or (None, None))
    if chosen.step not in (None, 1):
        raise UsageError(f"A range of episodes has no step, but this one has {chosen.step}. Use a filter instead.")
    return range(count)[chosen]


def _with_listing(source: Source, patterns: Collection[str], roots: Sequence[str]) -> Source:
    """A pattern may lead to a whole source, to some of its files, or to a folder in it that only stands for it."""
    name, places = _files.shown(source.location), [_files.shown(own.location) for own in source.segments]
    inner = [root for root in map(_files.shown, roots) if _files.contains(name, root)]
    listed: list[set[str]] = [set() for _ in places]
    for pattern in patterns:
        is_whole = covers(pattern, name)
        chosen = [] if is_whole else [own for own, place in zip(listed, places) if covers(pattern, place)]
        for own in chosen or (listed if is_whole or any(covers(pattern, root) for root in inner) else ()):
            own.add(pattern)
    segments = [replace(segment, listed_as=frozenset(own)) for segment, own in zip(source.segments, listed)]
    return source._replace(segments=segments)


def make_plan(
    sources: Sources,
    final_step: str = "auto",
    reader: ReaderArgument | None = None,
    depends: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    listed: Collection[str] = (),
    source_options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Plan:
    """The plan that reads every episode of the sources, and does nothing to them.

    Args:
        depends: The files that the reader uses besides those that it is given.
        options: The formats' reading options, by key.
        listed: The paths and globs to which a recipe gives operations of their own.
        source_options: For a path or glob, the reading options that replace those in `options`.
    """
    if final_step not in ("auto", *FINAL_STEPS):
        raise UsageError(f"final_step is 'auto', 'filler' or 'action', not {final_step!r}.")
    planning = Planning(uuid.uuid4().hex, final_step, [], options or {})
    function = None if reader is None else ReaderFunction(reader, depends)
    chooser = SourceOptions(source_options or {})
    planned, roots = _plan_paths(sources, function, planning) if function else _plan_found(sources, planning, chooser)
    if source_options:
        planning.notes += chooser.check_used(list(map(_files.shown, locations_of(sources))))
    planning.notes += [
        f"{name}: {revision.note}" for name, revision in _files.revisions(roots).items() if revision.note
    ]
    planned.sort(key=lambda source: _files.shown(source.location))
    if final_step != "auto":
        settled = [source for source in planned if source.final_step not in (None, final_step)]
        notes = [
            f"{_files.shown(own.location)}: it says itself that its final steps are {own.final_step}."
            for own in settled
        ]
        if settled and len(settled) == len(planned):
            raise UsageError(f"{notes[0]} Leave `final_step=` out.")
        planning.notes += notes
    for key, (_, format_) in _registry.reading_options().items():
        if key in planning.options and not any(source.format == format_.name for source in planned):
            raise UsageError(f"`{key}=` is for the format {format_.name}, and no source has that. Leave it out.")
    meaning = functools.reduce(Legend.union, (source.legend.replace(rows="") for source in planned))
    planned = [_with_listing(source, listed, roots) for source in planned] if listed else planned
    selection = {"episodes": None, "split": None, "final_step": final_step, **planning.options}
    if source_options:
        selection[SOURCE_OPTIONS] = [{"only": only, **source_options[only]} for only in sorted(source_options)]
    return Plan(
        EpisodeRange(spans_of(segment for source in planned for segment in source.segments), meaning),
        ReadOptions(),
        selection | (function.as_json() if function else {}),
        tuple(planned),
        tuple(roots),
        tuple(_shared_once(planning.notes)),
    )


def _plan_found(sources: Sources, planning: Planning, chooser: SourceOptions) -> tuple[list[Source], list[str]]:
    """The sources, and the paths under which they were found."""
    discovery = discover(sources)
    if refusals := [*discovery.broken.values(), *discovery.doubts]:
        raise refusals[0]

    def plan(format_: Format, found: list[Found], own: Mapping[str, Any]) -> list[Source]:
        return _plan_format(format_, found, replace(planning, options={**planning.options, **own}))

    planned = [own for item in discovery.by_format().items() for own in chooser.planned(*item, discovery.roots, plan)]
    own_files = {format_.name: format_.new_reader().own_files for format_ in discovery.by_format()}
    planned = _side_files.with_side_files(planned, discovery.listing, own_files)
    return _naming.told_apart(planned), discovery.roots


def _plan_paths(sources: Sources, function: ReaderFunction, planning: Planning) -> tuple[list[Source], list[str]]:
    every = sorted({path for location in locations_of(sources) for path in matches(location)})
    paths = [path for path in every if not _side_files.is_litter(_files.basename(path))] or every
    from beam_envlog._formats.custom import _reading as custom  # A format is imported only when it is met.

    planned = custom.plan(paths, function, planning.id)
    return [source._replace(segments=_numbered(source.segments)) for source in planned], paths


def _plan_format(format_: Format, found: list[Found], planning: Planning) -> list[Source]:
    reader = format_.new_reader()

    def plan_ours(one: Found) -> Source:
        assert one.manifest
        try:
            version = f"format {one.manifest['format_version']}"
            source = reader.plan(one, planning)
            if not source.is_edited:
                source = source._replace(segments=with_rates(source.segments, one.manifest))
            logs = [*one.manifest["logs"], *(describe_logs([source]) if source.is_edited and source.metadata else ())]
            listed = source.listed_files | _side_files.listed_files(one.manifest)
            source = source._replace(history=one.manifest.get("history", ()))
            return source._replace(logs=logs, version=source.version or version, listed_files=listed)
        except Error:
            raise
        except (KeyError, TypeError, ValueError) as error:
            name = _files.shown(_files.join(one.location, MANIFEST))
            raise DamageError(f"{name}: an entry is missing or wrong ({error}). Restore it from a copy.") from None

    others = [one for one in found if not one.manifest]
    ours = [one for one in found if one.manifest]
    sources = _files.in_parallel(plan_ours, ours, _files.threads_to_look_at([one.location for one in ours]))
    sources += reader.plan_all(others, planning) if others else []
    return [
        source._replace(format=format_.name, is_log=reader.is_log, segments=_numbered(source.segments))
        for source in sources
    ]


def _numbered(segments: Sequence[Segment]) -> list[Segment]:
    firsts = itertools.accumulate((segment.num_episodes for segment in segments), initial=0)
    return [replace(segment, first_in_source=first) if first else segment for segment, first in zip(segments, firsts)]


def _shared_once(notes: Sequence[str]) -> Iterator[str]:
    """Each note starts with a source's name. One that several sources have is given once, with their number."""
    by_text: dict[str, list[str]] = {}
    for note in notes:
        by_text.setdefault(note if isinstance(note, Loss) else note.partition(": ")[2] or note, []).append(note)
    for text, (first, *others) in by_text.items():
        yield f"{first.partition(': ')[0]} and {len(others):,} more: {text}" if set(others) - {first} else first
