"""Describes what some sources hold."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from beam_envlog._formats._abilities import HasCameraFiles, HasGlimpse, declared_cameras, largest_episode_bytes
from beam_envlog._formats._manifest import describe_logs
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._formats._reader import DroppedStepsError
from beam_envlog._formats._segment import Damaged, LostSegment, ReadOptions
from beam_envlog._model import _columns, _roles, _tree, _types
from beam_envlog._model._block import Block
from beam_envlog._model._facts import FINAL_STEPS
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._legend import METADATA, Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf, Type
from beam_envlog._passes import _preview
from beam_envlog._passes._accounting import json_warnings
from beam_envlog._passes._plan import Plan
from beam_envlog._read._planning import selected
from beam_envlog._system import _files
from beam_envlog.errors import DamageError

_STORE_THREADS = 16
_MOST_NAMED_FILES = 10


class Survey:
    """The types of the episodes added so far."""

    def __init__(self) -> None:
        self.known_schema: Schema | None = None
        self.empty_paths: set[Path] = set()
        self.roles: _roles.Roles = {}
        self.episodes = self.steps = 0
        self.endings: Counter[str] = Counter()
        self.final_steps: Counter[str] = Counter()
        self.damage: dict[str, None] = {}  # Its keys are the causes.

    def add(self, block: Block) -> None:
        for tree in block.trees:
            self.empty_paths.update(_empty_paths(tree))
        for group in block.groups():
            self.roles = _roles.of(group) | self.roles
            self.known_schema = self.known_schema.union(group.schema) if self.known_schema else group.schema
        self.episodes, self.steps = self.episodes + len(block), self.steps + block.num_rows
        self.endings.update(block.values("ending"))
        self.final_steps.update(FINAL_STEPS[has_filler] for has_filler in block.values("has_filler"))

    def merge(self, other: "Survey") -> None:
        if other.known_schema:
            self.known_schema = self.known_schema.union(other.known_schema) if self.known_schema else other.known_schema
        self.empty_paths |= other.empty_paths
        self.roles = other.roles | self.roles
        self.episodes, self.steps = self.episodes + other.episodes, self.steps + other.steps
        self.endings.update(other.endings)
        self.final_steps.update(other.final_steps)
        self.damage |= other.damage

    @property
    def schema(self) -> Schema:
        return self.known_schema or Schema(_types.NONE, _types.NONE, Legend())

    @property
    def always_none(self) -> list[str]:
        typed = [path for path, _ in _types.leaf_types(self.schema.steps)]
        unused = (path for path in self.empty_paths if not any(path[: len(t)] == t[: len(path)] for t in typed))
        return sorted(map(_tree.name_of, unused))


def _empty_paths(tree: Any, path: Path = ()) -> Iterator[Path]:
    if tree is None:
        yield path
    elif isinstance(tree, dict | tuple):
        for key, child in _tree.children(tree):
            yield from _empty_paths(child, (*path, key))


def describe_fields(
    type_: Type, legend: Legend, prefix: Path = (), roles: Mapping[str, str] | None = None
) -> dict[str, dict[str, Any]]:
    leaves = list(_types.leaf_types(type_, prefix))
    names = _tree.unique_names(_tree.name_of(path) for path, _ in leaves)
    return {
        name: {
            "dtype": leaf.dtype.name if leaf.kind in ("number", "image") else leaf.kind,
            "shape": list(leaf.shape),
            "nullable": leaf.nullable,
            **({"encoding": leaf.encoding or "image"} if leaf.kind == "image" else {}),
            **({"role": roles[name]} if roles and name in roles else {}),
            **legend.note(name).shown(),
        }
        for name, (_, leaf) in zip(names, leaves)
    }


def _cut_between_files(episodes: EpisodeRange, most: int) -> list[EpisodeRange]:
    """Unlike a split by bytes, this opens no file."""
    starts = [span.indices.start for span in episodes.spans[:: len(episodes.spans) // most + 1]]
    return [episodes.part(start, stop) for start, stop in itertools.pairwise([*starts, episodes.stop])]


def _glimpsed(part: EpisodeRange) -> EpisodeRange:
    """Of a large recording, the start of one episode stands for all."""
    spans = []
    for span in part.spans:
        own = span.segment.glimpse() if isinstance(span.segment, HasGlimpse) else span.segment
        spans.append(span if own is span.segment else span._replace(segment=own, stop=span.start + 1))
    return dataclasses.replace(part, spans=tuple(spans))


def _survey(parts: list[EpisodeRange], options: ReadOptions) -> Survey:
    """On a store, several files are read at once, as most of the time goes in waiting."""

    def of_part(part: EpisodeRange) -> Survey:
        survey = Survey()
        for item in part.read(options):
            if isinstance(item, Damaged):
                survey.damage[item.cause] = None
            elif isinstance(item, Block):
                survey.add(item)
        return survey

    segments, whole = [span.segment for part in parts for span in part.spans], Survey()
    threads = 1
    if any(segment.requests_are_slow for segment in segments):
        largest = max(map(largest_episode_bytes, segments))
        threads = max(1, min(_STORE_THREADS, _preview.SCAN_BYTES // max(largest, 1)))
        parts = [piece for part in parts for piece in _cut_between_files(part, 4 * threads)]
    for own in _files.in_parallel(of_part, parts, threads):
        whole.merge(own)
    return whole


def inspect(plan: Plan, everything: bool, split: tuple[str, ...] | None = None) -> dict[str, Any]:
    overviews = [source.overview(everything) for source in plan.sources if source.overview]
    refusals = [source.refusal for source in plan.sources if source.refusal]
    plan = dataclasses.replace(plan, sources=tuple(source._replace(refusal="") for source in plan.sources))
    piece_steps = _preview.safe_piece_steps(plan.episodes)
    options = ReadOptions(skip_damaged=True, max_episode_steps=piece_steps, checks_pictures=everything)
    episodes, declared = selected(plan, options, split=split).episodes, dict[Path, Leaf]()
    for segment in () if everything else (span.segment for span in episodes.spans):
        if _files.store_of(segment.location).requests_are_rationed:
            declared |= declared_cameras(segment)
    options = dataclasses.replace(options, unused=tuple(map(_tree.name_of, declared)))
    parts = _preview.spread_sample(episodes, episodes.decoded_bytes if everything else _preview.SCAN_BYTES)
    scanned, notes = sum(part.count for part in parts), [*plan.notes, *refusals[:1]]
    glimpses = parts if everything else list(map(_glimpsed, parts))
    is_glimpse, parts = any(new.spans != old.spans for new, old in zip(glimpses, parts)), glimpses
    try:
        survey = _survey(parts, options)
    except DroppedStepsError as error:
        survey = _survey(parts, dataclasses.replace(options, alignment="logged"))
        notes.append(f"{error} Its fields are shown as they were logged.")
    damage = survey.damage
    if damage and not survey.episodes and not overviews:
        raise DamageError(f"No episode can be read. {next(iter(damage))}")
    segments, schema = [span.segment for span in episodes.spans], survey.schema
    for path, leaf in declared.items():
        camera = functools.reduce(lambda inner, key: _types.struct({key: inner}), path[::-1], cast(Type, leaf))
        schema = schema._replace(steps=_with_fields_of(schema.steps, camera))
        stand_in = EncodedImage(b"", tuple(size or 0 for size in leaf.shape), leaf.dtype.name)
        survey.roles |= _roles.decided(plan.episodes.meaning, {_tree.name_of(path): stand_in})
    counts = [segment.num_steps for segment in segments]
    splits: Counter[str] = Counter()
    for segment in segments:
        splits.update({segment.split: segment.num_episodes} if segment.split else {})
    return {
        "episodes": episodes.count,
        "steps": sum(filter(None, counts))
        if None not in counts
        else survey.steps
        if scanned >= episodes.count and not is_glimpse
        else None,
        "stored_bytes": sum(segment.stored_bytes for segment in segments),
        "decoded_bytes": episodes.decoded_bytes,
        "shards": len(segments),
        "sources": [
            {
                "path": _files.shown(source.location),
                "format": source.format,
                "version": source.version or None,
                "final_step": source.final_step,
                **({"moved": source.moved} if source.moved else {}),
                **({"history": source.history} if source.history else {}),
                **(
                    {"commit": revision.commit, "revision": revision.name}
                    if (revision := _files.store_of(source.location).revision_of(source.location))
                    else {}
                ),
            }
            for source in plan.sources
        ],
        **({"recordings": overviews, "first_rows_only": is_glimpse} if overviews else {}),
        "splits": dict(splits),
        "scanned_episodes": min(scanned, episodes.count),
        "fields": describe_fields(schema.steps, schema.legend, roles=survey.roles),
        "always_none": survey.always_none,
        "episode_metadata": describe_fields(schema.metadata, schema.legend, (METADATA,)),
        "endings": dict(survey.endings),
        "final_steps": dict(survey.final_steps),
        "dataset": episodes.meaning.dataset_json(),
        "spec_mismatches": _spec_mismatches(plan, schema.steps) if survey.episodes else [],
        "logs": describe_logs(plan.sources),
        "warnings": [*notes, *damage, *_known_damage(episodes, damage), *json_warnings(schema)],
    }


def _known_damage(episodes: EpisodeRange, met: Iterable[str]) -> list[str]:
    """What planning has found in the episodes that were not read."""
    causes: dict[str, None] = {}
    for segment in (span.segment for span in episodes.spans):
        if isinstance(segment, LostSegment):
            causes[f"{_files.shown(segment.location)}: {segment.cause}"] = None
        elif isinstance(segment, HasCameraFiles):
            causes |= dict.fromkeys(segment.losses())
    named = {cause.partition(": ")[0] for cause in met}
    others = [f"{cause}." for cause in causes if cause.partition(": ")[0] not in named]
    extra = len(others) - _MOST_NAMED_FILES
    return others[:_MOST_NAMED_FILES] + [f"Further files that are missing or damaged: {extra:,}."] * (extra > 0)


def _with_fields_of(first: Type, second: Type) -> Type:
    """Unlike a union, it makes no field nullable."""
    if not (isinstance(first, _types.Struct) and isinstance(second, _types.Struct)):
        return second
    known = dict(first.fields)
    added = {key: _with_fields_of(known.get(key, _types.NONE), own) for key, own in second.fields}
    return _types.struct(known | added, first.is_tuple)


def _spec_mismatches(plan: Plan, steps: Type) -> list[dict[str, Any]]:
    actual = {_tree.name_of(path): leaf for path, leaf in _types.leaf_types(steps)}
    found: dict[tuple[str, str | None, str | None], None] = {}
    for source in plan.sources:
        for name, example in source.specs().items():
            type_ = _columns.type_of(_columns.from_values([example]), measure=False)
            stated = {_tree.name_of(path): leaf for path, leaf in _types.leaf_types(type_, (name,))}
            for field in sorted(stated.keys() | {field for field in actual if _tree.is_within(field, [name])}):
                labels = _label(stated.get(field)), _label(actual.get(field))
                if labels[0] != labels[1]:
                    found[(field, *labels)] = None
    return [{"field": field, "spec": spec, "data": data} for field, spec, data in found]


def _label(leaf: Leaf | None) -> str | None:
    return leaf.label if leaf else None
