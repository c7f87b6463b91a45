"""How two sides differ in what their sources say of themselves: attributes, specs, and arrays beside the episodes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from beam_envlog._formats._manifest import describe_logs
from beam_envlog._formats._reader import Source
from beam_envlog._model import _tree

_Attributes = dict[_tree.Path, Any]


def differences(a: Sequence[Source], b: Sequence[Source]) -> dict[str, dict[str, Any]]:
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
