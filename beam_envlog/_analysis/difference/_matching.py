"""Matches the episodes of two sides by id, and finds the pairs that must be looked at."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._analysis.difference import _descriptions
from beam_envlog._analysis.difference._digests import Digests
from beam_envlog._formats._range import EpisodeRange
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import Legend
from beam_envlog._model._tree import unique_names
from beam_envlog._passes._plan import Plan
from beam_envlog._system import _files


class Side(NamedTuple):
    """`plan` reads dimensions in an order that both sides share, and `meaning` is the side's own."""

    plan: Plan
    meaning: Legend


@dataclass(frozen=True)
class Pairs:
    """Episodes with the same id on both sides, in the order of A. `differs` has a column for each of `names`."""

    a: EpisodeRange
    b: EpisodeRange
    indices_in_b: Array
    ids: list[str]
    names: list[str]
    differs: Array


def match(sides: tuple[Side, Side], a: Digests, b: Digests) -> tuple[dict[str, Any], Iterator[Pairs]]:
    """What is known already, and the work for the second pass."""
    in_a, in_b = _indices_by_id(a), _indices_by_id(b)
    renamed = _renaming(sides, in_a, in_b)
    if renamed:
        in_b = {renamed["a"] + name.removeprefix(renamed["b"]): index for name, index in in_b.items()}
    ids = [name for name in in_a if name in in_b]
    indices_in_a, indices_in_b = (np.array([own[name] for name in ids], np.int64) for own in (in_a, in_b))
    names = sorted(a.names & b.names)
    differs = np.zeros((len(ids), len(names)), bool)
    for place, name in enumerate(names):
        differs[:, place] = a.of_field(name, indices_in_a) != b.of_field(name, indices_in_b)
    known = {
        "episodes": {"a": len(in_a), "b": len(in_b), "matched": len(ids)},
        "renamed": renamed,
        "added": [own for name, own in zip(in_b, _indices_by_id(b)) if name not in in_a],
        "removed": [name for name in in_a if name not in in_b],
        **_descriptions.differences(a.schema, b.schema, sides[0].meaning, sides[1].meaning),
        "attributes": _descriptions.attribute_differences(sides[0].plan.sources, sides[1].plan.sources),
    }
    if a.schema and b.schema:  # A schema has one leaf for all of an irregular value, whose parts have digests.
        for key, own in (("only_in_a", a.names - b.names), ("only_in_b", b.names - a.names)):
            known["schema"][key] += sorted(own - set(known["schema"][key]))
    known |= _of_pairs(a, b, zip(ids, indices_in_a.tolist(), indices_in_b.tolist()), known["meaning"])

    def work() -> Iterator[Pairs]:
        if not len(doubtful := indices_in_a[differs.any(axis=1)]):
            return
        plan = sides[0].plan
        for part in plan.ranges([plan.episodes.only(doubtful)]):
            rows = indices_in_a.searchsorted(part.indices())
            others = sides[1].plan.episodes.only(indices_in_b[rows])
            yield Pairs(part, others, indices_in_b[rows], [ids[row] for row in rows.tolist()], names, differs[rows])

    return known, work()


def _of_pairs(a: Digests, b: Digests, pairs: Iterable[tuple[str, int, int]], meaning: dict[str, Any]) -> dict[str, Any]:
    """The tasks, rates and names that differ, by id. `pairs` has each id with its index on both sides."""
    tasks, meanings = {}, {}
    for name, in_a, in_b in pairs:
        if (old := a.tasks.get(in_a)) != (new := b.tasks.get(in_b)):
            tasks[name] = {"a": old, "b": new}
        of_a, of_b = a.meanings[in_a], b.meanings[in_b]
        if of_a != of_b and (unequal := _descriptions.of_episodes(of_a, of_b, meaning)):
            meanings[name] = unequal
    return {"tasks": tasks, "episode_meaning": meanings}


def _indices_by_id(digests: Digests) -> dict[str, int]:
    """An id that repeats gets the suffix that a writer would give it."""
    indices = sorted(digests.ids)
    return dict(zip(unique_names(digests.ids[index] for index in indices), indices))


def _renaming(sides: tuple[Side, Side], *ids: Collection[str]) -> dict[str, str] | None:
    """A copy under another name has other ids, where those start with its name. This gives both starts."""
    starts = {}
    for key, (plan, _), own in zip("ab", sides, ids):
        starts[key] = f"{_files.basename(plan.sources[0].location)}/"
        if len(plan.sources) > 1 or not own or not all(name.startswith(starts[key]) for name in own):
            return None
    return starts if starts["a"] != starts["b"] else None
