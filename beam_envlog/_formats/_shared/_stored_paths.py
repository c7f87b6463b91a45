"""Finds a place for every stored array, also where its name is that of a group, or one that a reader makes itself."""

from collections.abc import Collection, Container, Mapping

from beam_envlog._model._tree import Path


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
