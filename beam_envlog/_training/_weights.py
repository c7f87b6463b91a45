"""Finds the episodes of each source that batches are given a weight for."""

import math
import re
from collections.abc import Mapping

import numpy as np

from beam_envlog._formats._range import EpisodeRange
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files
from beam_envlog.errors import UsageError

_VERSION = re.compile(r"/\d+\.\d+\.\d+$")


def _is_named(path: str, name: str) -> bool:
    """By the end of the path, with or without the version that TFDS puts there."""
    slashed = "/" + path.replace("\\", "/")
    return any(end.endswith("/" + name.strip("/")) for end in (slashed, _VERSION.sub("", slashed)))


def by_source(plan: Plan, weights: Mapping[str, float]) -> list[tuple[EpisodeRange, float]]:
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights.values()) or not any(weights.values()):
        raise UsageError(f"Weights are numbers from 0 up, and not all 0, unlike {dict(weights)}.")
    sources = _opened_sources(plan)
    if not any(_is_named(path, name) for path in sources for name in weights):
        sources = _recorded_sources(plan)
    named = {path: max((name for name in weights if _is_named(path, name)), key=len, default=None) for path in sources}
    if unused := weights.keys() - set(named.values()):
        listed = ", ".join(list(sources)[:20])
        raise UsageError(f"No source's path ends in {min(unused)!r}. The sources are: {listed}.")
    if unweighted := [path for path, name in named.items() if name is None]:
        raise UsageError(f"The source {unweighted[0]} has no weight. Give it one, or 0 to leave it out.")
    return [
        (
            plan.episodes.only(
                np.concatenate([part for path in named if named[path] == name for part in sources[path]])
            ),
            weight,
        )
        for name, weight in sorted(weights.items())
        if weight
    ]


def _opened_sources(plan: Plan) -> dict[str, list[Array]]:
    owners = {id(segment): _files.shown(source.location) for source in plan.sources for segment in source.segments}
    found: dict[str, list[Array]] = {}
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
