"""Describes what some sources hold."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from beam_envlog._formats._format import Types
from beam_envlog._formats._manifest import describe_logs
from beam_envlog._formats._segment import BLOCK_BYTES, Damaged, ReadOptions
from beam_envlog._formats.envlogger import _specs
from beam_envlog._model import _columns, _tree, _types
from beam_envlog._model._batch import Gatherer
from beam_envlog._model._episode import Episode
from beam_envlog._model._tree import Path
from beam_envlog._model._types import Leaf, Type
from beam_envlog._read._plan import EpisodeRange, Plan
from beam_envlog._system import _files
from beam_envlog._write._publishing import json_warnings
from beam_envlog._write._staging import types_of

SCAN_BYTES = 512 << 20
_SCAN_PLACES = 16


class Survey:
    """The types of the episodes added so far."""

    def __init__(self) -> None:
        self._gatherer = Gatherer()
        self._types: Types | None = None
        self._named: set[Path] = set()
        self._last_block: object = None
        self.episodes = self.steps = 0
        self.endings: Counter[str] = Counter()

    def add(self, episode: Episode) -> None:
        block = episode._block
        if block is None or block is not self._last_block or block.decoded().separate:
            self._named.update(_empty_paths(episode._loaded().columns))
        self._last_block = block
        self.episodes, self.steps = self.episodes + 1, self.steps + episode.num_steps
        self._gatherer.add(episode)
        if self._gatherer.nbytes >= BLOCK_BYTES:
            self._settle()

    def _settle(self) -> None:
        if batches := self._gatherer.take():
            self._types = types_of(batches) if self._types is None else self._types.union(types_of(batches))
            self.endings.update(ending for batch in batches for ending in batch.about["ending"].tolist())

    @property
    def types(self) -> Types:
        self._settle()
        return self._types or Types(_types.NONE, _types.NONE, "rlds")

    @property
    def always_none(self) -> list[str]:
        typed = [path for path, _ in _types.leaf_types(self.types.steps)]
        unused = (path for path in self._named if not any(path[: len(t)] == t[: len(path)] for t in typed))
        return sorted(map(_tree.name_of, unused))


def _empty_paths(tree: Any, path: Path = ()) -> Iterator[Path]:
    if tree is None:
        yield path
    elif isinstance(tree, dict | tuple):
        for key, child in _tree.children(tree):
            yield from _empty_paths(child, (*path, key))


def spread_sample(plan: Plan, indices: range, budget: int) -> list[EpisodeRange]:
    """All episodes if they fit the budget in bytes, else runs of them from the first to the last."""
    total = plan.decoded_bytes(indices.start, indices.stop)
    if total <= budget:
        return [plan.range(indices.start, indices.stop)]
    count = max(1, len(indices) * budget // total)
    places = min(count, _SCAN_PLACES)
    length = count // places
    starts = {indices.start + (len(indices) - length) * place // max(places - 1, 1) for place in range(places)}
    return [plan.range(start, start + length) for start in sorted(starts)]


def describe_fields(type_: Type, prefix: Path = ()) -> dict[str, dict[str, Any]]:
    leaves = list(_types.leaf_types(type_, prefix))
    names = _tree.unique_names(_tree.name_of(path) for path, _ in leaves)
    return {
        name: {
            "dtype": leaf.dtype.name if leaf.kind in ("number", "image") else leaf.kind,
            "shape": list(leaf.shape),
            "nullable": leaf.nullable,
            **({"encoding": leaf.encoding or "image"} if leaf.kind == "image" else {}),
        }
        for name, (_, leaf) in zip(names, leaves)
    }


def inspect(plan: Plan, everything: bool) -> dict[str, Any]:
    survey, damage = Survey(), {}
    options = ReadOptions(skip_damaged=True, max_episode_steps=safe_piece_steps(plan))
    decoded = plan.decoded_bytes(0, plan.num_episodes)
    scanned = 0
    for episodes in spread_sample(plan, range(plan.num_episodes), decoded if everything else SCAN_BYTES):
        for item in episodes.read(options, object()):
            if isinstance(item, Damaged):
                damage[item.cause] = True
            else:
                survey.add(item)
        scanned += episodes.stop - episodes.start
    counts = [segment.num_steps for segment in plan.segments]
    complete = scanned >= plan.num_episodes
    return {
        "episodes": plan.num_episodes,
        "steps": sum(filter(None, counts)) if None not in counts else survey.steps if complete else None,
        "stored_bytes": sum(segment.stored_bytes for segment in plan.segments),
        "decoded_bytes": decoded,
        "shards": len(plan.segments),
        "sources": [{"path": _files.shown(source.location), "format": source.format} for source in plan.sources],
        "scanned_episodes": min(scanned, plan.num_episodes),
        "fields": describe_fields(survey.types.steps),
        "always_none": survey.always_none,
        "episode_metadata": describe_fields(survey.types.metadata, ("metadata",)),
        "endings": dict(survey.endings),
        "spec_mismatches": _spec_mismatches(plan, survey.types.steps) if survey.episodes else [],
        "logs": describe_logs(plan.sources),
        "warnings": [*plan.notes, *damage, *json_warnings(survey.types)],
    }


def safe_piece_steps(plan: Plan) -> int | None:
    """A `max_episode_steps` under which a look at the data stays small, or None if no episode is huge."""
    sizes = [
        segment.decoded_bytes // (segment.num_steps or 1)
        for segment in plan.segments
        if segment.largest_episode_bytes > SCAN_BYTES
    ]
    return max(1, SCAN_BYTES // 4 // max(*sizes, 1)) if sizes else None


def _spec_mismatches(plan: Plan, steps: Type) -> list[dict[str, Any]]:
    actual = {_tree.name_of(path): leaf for path, leaf in _types.leaf_types(steps)}
    found: dict[tuple[str, str | None, str | None], None] = {}
    for source in plan.sources:
        for name in _specs.SPEC_FIELDS:
            if (spec := _specs.encoded_spec(source.metadata, name)) is None:
                continue
            type_ = _columns.type_of(_columns.from_values([_specs.example_value(spec)]), measure=False)
            stated = {_tree.name_of(path): leaf for path, leaf in _types.leaf_types(type_, (name,))}
            for field in sorted(stated.keys() | {field for field in actual if _tree.is_within(field, [name])}):
                labels = _label(stated.get(field)), _label(actual.get(field))
                if labels[0] != labels[1]:
                    found[(field, *labels)] = None
    return [{"field": field, "spec": spec, "data": data} for field, spec, data in found]


def _label(leaf: Leaf | None) -> str | None:
    return leaf.label if leaf else None
