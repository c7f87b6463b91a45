"""How two sides differ apart from their values: in types, in meaning, and in what their sources say of themselves."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from beam_envlog._formats._manifest import describe_logs
from beam_envlog._formats._reader import Source
from beam_envlog._model import _tree
from beam_envlog._model._legend import Legend
from beam_envlog._model._schema import Schema
from beam_envlog._model._tree import unique_names
from beam_envlog._model._types import Leaf

_OF_THE_DATASET = ("fps", "robot_type", "description", "license", "citation")
_Attributes = dict[_tree.Path, Any]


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
        yield f"groups of {name}", notes[0].shown().get("groups"), notes[1].shown().get("groups")
        yield f"description of {name}", notes[0].description or None, notes[1].description or None


def _unequal(entries: Iterator[tuple[str, Any, Any]]) -> dict[str, dict[str, Any]]:
    return {name: {"a": a, "b": b} for name, a, b in entries if a != b}


def attribute_differences(a: Sequence[Source], b: Sequence[Source]) -> dict[str, dict[str, Any]]:
    """A dataset of ours stands for the sources that it was made from, whose attributes its manifest keeps."""
    names, values = [], []
    for source, of_a, of_b in _paired(_by_source(a), _by_source(b)):
        for path in dict.fromkeys([*of_a, *of_b]):
            if of_a.get(path) != of_b.get(path):
                names.append(f"{source}: " * bool(source) + _tree.name_of(path))
                values.append({"a": of_a.get(path), "b": of_b.get(path)})
    return dict(zip(_tree.unique_names(names), values))


def _by_source(sources: Sequence[Source]) -> dict[str, _Attributes]:
    """By the end of the path that tells a source from the others on its side. That of an only source is empty."""
    entries = describe_logs(sources)
    paths = [str(entry.get("path", "")).replace("\\", "/").split("/") for entry in entries]
    shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))))
    names = _tree.unique_names("/".join(path[shared:]) for path in paths)
    return {name: dict(_tree.leaves(entry | {"path": None})) for name, entry in zip(names, entries)}


def _paired(a: dict[str, _Attributes], b: dict[str, _Attributes]) -> Iterator[tuple[str, _Attributes, _Attributes]]:
    """By name. The rest may have been renamed, so equal ones are passed over, and the others go in their order."""
    yield from ((name, a[name], b[name]) for name in a if name in b)
    only_a, only_b = [], [(name, own) for name, own in b.items() if name not in a and own]
    for name, own in a.items():
        if name not in b and own:
            if (twin := next((place for place, (_, other) in enumerate(only_b) if other == own), None)) is None:
                only_a.append((name, own))
            else:
                del only_b[twin]
    nothing: tuple[str, _Attributes] = "", {}
    for (name_a, of_a), (name_b, of_b) in itertools.zip_longest(only_a, only_b, fillvalue=nothing):
        yield name_a or name_b, of_a, of_b
