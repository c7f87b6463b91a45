"""How the fields of two sides differ in their types and in their meaning."""

from collections.abc import Iterator
from typing import Any

from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import unique_names
from beam_envlog._model._types import Leaf

_OF_THE_DATASET = ("fps", "robot_type", "description", "license", "citation")


def differences(a: Schema | None, b: Schema | None, meaning_a: Legend, meaning_b: Legend) -> dict[str, Any]:
    """A side without episodes has no schema, and nothing to differ in."""
    if not (a and b):
        return {"schema": {"only_in_a": [], "only_in_b": [], "types": {}}, "meaning": {}}
    in_a, in_b = _leaves(a), _leaves(b)
    shared = [name for name in in_a if name in in_b]
    schema = {
        "only_in_a": [name for name in in_a if name not in in_b],
        "only_in_b": [name for name in in_b if name not in in_a],
        "types": _unequal((name, in_a[name].label, in_b[name].label) for name in shared),
    }
    legends = meaning_a.replace(rows=a.legend.rows), meaning_b.replace(rows=b.legend.rows)
    return {"schema": schema, "meaning": _unequal(_meanings(*legends, shared))}


def _leaves(schema: Schema) -> dict[str, Leaf]:
    leaves = list(schema.leaves())
    return dict(zip(unique_names(name for name, _ in leaves), (leaf for _, leaf in leaves)))


def of_episodes(a: dict[str, Any], b: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    """How the meanings of two episodes differ, other than in the way in which their whole sides are `known` to."""
    unequal = _unequal((key, a[key], b[key]) for key in a if key in b)
    return {key: both for key, both in unequal.items() if both != known.get(key)}


def _meanings(a: Legend, b: Legend, fields: list[str]) -> Iterator[tuple[str, Any, Any]]:
    yield "rows", a.rows, b.rows
    for key in _OF_THE_DATASET:
        yield key, a.dataset_json().get(key), b.dataset_json().get(key)
    for name in fields:
        notes = a.note(name), b.note(name)
        yield f"dimensions of {name}", list(notes[0].dimensions or ()) or None, list(notes[1].dimensions or ()) or None
        yield f"description of {name}", notes[0].description or None, notes[1].description or None


def _unequal(entries: Iterator[tuple[str, Any, Any]]) -> dict[str, dict[str, Any]]:
    return {name: {"a": a, "b": b} for name, a, b in entries if a != b}
