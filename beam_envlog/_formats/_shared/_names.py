"""Keeps what a file stores under a name that is taken, by a reader's own field or by something else in the file."""

import functools
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

from beam_envlog._model._tree import Path

PREFIX = "source_"


def field_names(stored: Iterable[str], renamed: Mapping[str, str], made: Collection[str]) -> Mapping[str, str]:
    """What to call each array or group at the top of an episode, where the reader has `made` some fields itself."""
    return _field_names(frozenset(stored), tuple(renamed.items()), frozenset(made))


@functools.lru_cache(maxsize=16)  # The episodes of a source mostly have the same names.
def _field_names(stored: frozenset[str], renamed: tuple[tuple[str, str], ...], made: frozenset[str]) -> dict[str, str]:
    names = {old: new for old, new in renamed if old in stored}
    taken = {*made, *names.values()}
    for old in sorted(stored - names.keys()):
        new = old
        while new in taken or (new != old and new in stored):
            new = PREFIX + new
        names[old] = new
        taken.add(new)
    return names


def nested_apart(entries: Collection[tuple[Path, Any]], made: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The tree of these values beside those that the reader `made`. Of two with one name, the later gets the prefix."""
    root, groups = dict(made or {}), set[Path]()
    stored = {path[:depth] for path, _ in entries for depth in range(1, len(path) + 1)}
    for path, value in entries:
        group, place = root, tuple[Any, ...]()
        for depth, key in enumerate(path, 1):
            name, is_value = key, depth == len(path)
            while (name in group and (is_value or (*place, name) not in groups)) or (
                name != key and (*place, name) in stored
            ):
                name = PREFIX + name
            if is_value:
                group[name] = value
            else:
                groups.add(place := (*place, name))
                group = group.setdefault(name, {})
    return root


def free_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name = f"source_{name}"
    return name


def free_paths(wanted: Mapping[str, Path], made: Collection[str] = ()) -> dict[str, Path]:
    """A path for each array, none of which lies in another or under one of the top-level names in `made`."""
    tops = {*made, *(path[0] for path in wanted.values())}
    moved = {key: (free_name(path[0], tops), *path[1:]) if path[0] in made else path for key, path in wanted.items()}
    groups = {path[:depth] for path in moved.values() for depth in range(1, len(path))}
    asked, given = set(moved.values()), dict[Path, str]()
    for key, own in moved.items():
        path = own
        while path in groups or path in given or (path != own and path in asked):
            path = (*path[:-1], f"source_{path[-1]}")
        given[path] = key
    return {key: path for path, key in given.items()}
