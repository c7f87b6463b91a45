"""Finds the episodes of each source that batches are given a weight for."""

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog._system._globs import covers
from beam_envlog.errors import UsageError

_VERSION = re.compile(r"/\d+\.\d+\.\d+$")
Weights = Mapping[Any, float]  # Each key is a text or a path.


def _is_named(path: str, name: str) -> bool:
    """By the end of the path, with or without the version that TFDS puts there."""
    slashed = "/" + path.replace("\\", "/")
    return any(end.endswith("/" + name.strip("/")) for end in (slashed, _VERSION.sub("", slashed)))


def _name_of(source: str, file: str, passed: Mapping[str, str]) -> str | None:
    """`passed` has each name as a whole path, which may be a folder above the source, a glob, or a file in it."""

    def closeness(name: str) -> tuple[int, int]:
        if covers(passed[name], file) and not covers(passed[name], source):
            return 3, len(passed[name])
        if _is_named(source, name):
            return 2, len(name)
        is_meant = covers(passed[name], source) or (_files.contains(source, passed[name]) and file == source)
        return int(is_meant), len(passed[name])

    best = max(passed, key=closeness)
    return best if closeness(best)[0] else None


def by_source(plan: Plan, stated: Weights) -> list[tuple[EpisodeRange, float]]:
    weights = {os.fspath(name): weight for name, weight in stated.items()}
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights.values()) or not any(weights.values()):
        raise UsageError(f"Weights are numbers from 0 up, and not all 0, unlike {weights}.")
    passed = {name: _files.shown(_files.locate(name)) for name in weights}
    sources = _opened_sources(plan, passed.values())
    if not any(_name_of(*place, passed) for place in sources):
        sources = {(source, source): indices for source, indices in _recorded_sources(plan).items()}
    named = {place: _name_of(*place, passed) for place in sources}
    if unused := weights.keys() - set(named.values()):
        listed = ", ".join(list(dict.fromkeys(source for source, _ in sources))[:20])
        raise UsageError(f"No source's path ends in {min(unused)!r}. The sources are: {listed}.")
    if unweighted := [file for (_, file), name in named.items() if name is None]:
        raise UsageError(f"The source {unweighted[0]} has no weight. Give it one, or 0 to leave it out.")
    return [
        (
            plan.episodes.only(np.concatenate([part for own in named if named[own] == name for part in sources[own]])),
            weight,
        )
        for name, weight in sorted(weights.items())
        if weight
    ]


def _opened_sources(plan: Plan, passed: Collection[str]) -> dict[tuple[str, str], list[Array]]:
    """By the source, and by the file too where a name leads to only some of its files."""
    found: dict[tuple[str, str], list[Array]] = {}
    owners: dict[int, tuple[str, str]] = {}
    for source in plan.sources:
        name, files = _files.shown(source.location), [_files.shown(own.location) for own in source.segments]
        inner = [path for path in passed if _files.contains(name, path) and not covers(path, name)]
        is_divided = any(covers(path, file) for path in inner for file in files)
        owners |= {id(own): (name, file if is_divided else name) for own, file in zip(source.segments, files)}
    for span in plan.episodes.spans:
        own = plan.episodes.part(span.indices.start, span.indices.stop)
        found.setdefault(owners[id(span.segment)], []).append(own.indices())
    return found


def _recorded_sources(plan: Plan) -> dict[str, list[Array]]:
    """Of a dataset that was merged from several."""
    found: dict[str, list[Array]] = {}
    for block in plan.episodes.read(plan.options):
        for source in set(block.values("source")) if isinstance(block, Block) else ():
            assert isinstance(block, Block)
            found.setdefault(source, []).append(block.fact("index")[block.fact("source") == source])
    return found
