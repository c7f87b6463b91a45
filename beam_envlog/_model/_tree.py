"""Nested dicts and tuples of columns. None stands for a field that has no value in any row."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

Tree = Any
Path = tuple[Any, ...]


class ReadOnlyDict(dict[Any, Any]):
    """Refuses changes, which an immutable episode would otherwise ignore. Its copies are plain dicts."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An episode's steps are read-only. Use episode.with_steps(...) or episode.replace(steps=...).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


_LEADING = ("step_type", "observation", "action", "reward", "discount", "is_first", "is_last", "is_terminal")
_RANK = {name: rank for rank, name in enumerate(_LEADING)}


def key_order(key: Any) -> tuple[int, Any]:
    """A log stores keys in no fixed order, so all output uses this one."""
    if isinstance(key, str):
        return _RANK.get(key, len(_RANK)), key
    return (len(_RANK) + 1, key) if isinstance(key, int) else (len(_RANK) + 2, repr(key))


def children(tree: Tree) -> Iterable[tuple[Any, Tree]]:
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, dict | tuple):
        for key, child in children(tree):
            yield from leaves(child, (*path, key))
    elif tree is not None:
        yield path, tree


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple([map_leaves(function, child) for child in tree])
    return None if tree is None else function(tree)


def map_paths(function: Callable[[Path, Any], Any], tree: Tree, path: Path = ()) -> Tree:
    if isinstance(tree, dict):
        return {key: map_paths(function, child, (*path, key)) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple([map_paths(function, child, (*path, key)) for key, child in enumerate(tree)])
    return None if tree is None else function(path, tree)


def sliced(tree: Tree, rows: slice) -> Tree:
    return map_leaves(operator.itemgetter(rows), tree)


class Sliceable:
    """A dict or tuple of columns, for cutting many times. Its slices have read-only dicts."""

    def __init__(self, tree: Tree) -> None:
        self._is_tuple = isinstance(tree, tuple)
        self._parts = [
            (k, Sliceable(child) if isinstance(child, dict | tuple) else child) for k, child in children(tree)
        ]

    def __getitem__(self, rows: slice) -> Tree:
        if self._is_tuple:
            return tuple([None if part is None else part[rows] for _, part in self._parts])
        cut = {}
        for key, part in self._parts:  # A loop is quicker here than a comprehension.
            cut[key] = part[rows]
        return ReadOnlyDict(cut)


def pruned(tree: Tree) -> Tree:
    """Leaves out what is None. Inside a tuple, a None stays so that later positions keep their numbers."""
    if isinstance(tree, dict):
        kept = [(key, value) for key, child in tree.items() if (value := pruned(child)) is not None]
        return dict(kept) if kept else None
    if isinstance(tree, tuple):
        items = [pruned(child) for child in tree]
        while items and items[-1] is None:
            items.pop()
        return tuple(items) or None
    return tree


def get(tree: Tree, path: Path) -> Tree:
    for key in path:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif isinstance(tree, tuple) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree


def replaced(tree: Tree, path: Path, value: Tree) -> Tree:
    """A copy of the tree with `value` at `path`."""
    if not path:
        return value
    if isinstance(tree, tuple):
        return tuple(replaced(child, path[1:], value) if key == path[0] else child for key, child in enumerate(tree))
    return {**(tree or {}), path[0]: replaced((tree or {}).get(path[0]), path[1:], value)}


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def find(tree: Tree, name: str) -> Path | None:
    """The path of the field, group or column called `name`. Keys may hold slashes themselves."""
    if "~" in name and (path := next((p for p, known in column_names(tree).items() if known == name), None)):
        return path
    if isinstance(tree, dict | tuple):
        for key, child in children(tree):
            if child is not None and name == str(key):
                return (key,)
            if name.startswith(f"{key}/") and (rest := find(child, name[len(str(key)) + 1 :])):
                return (key, *rest)
    return None


def column_names(tree: Tree) -> dict[Path, str]:
    """What a table calls each field. Where two paths read the same, the later one has ~2."""
    paths = sorted((path for path, _ in leaves(tree)), key=lambda path: tuple(map(key_order, path)))
    return dict(zip(paths, unique_names(map(name_of, paths))))


def chosen_paths(tree: Tree, names: Iterable[str]) -> set[Path]:
    """The fields that these names of fields, groups or columns stand for."""
    wanted = tuple(names)
    return {path for path, name in column_names(tree).items() if name in wanted or is_within(name_of(path), wanted)}


def selected(tree: Tree, names: Iterable[str]) -> Tree:
    kept = chosen_paths(tree, names)
    return map_paths(lambda path, column: column if path in kept else None, tree)


def all_names(tree: Tree, path: Path = ()) -> Iterator[str]:
    """Of every field and group that has a value."""
    for place, name in column_names(tree).items():
        yield name_of((*path, name)) if place else name_of(path)
        yield from (name_of((*path, *place)[:depth]) for depth in range(1, len(path) + len(place)))


def as_names(fields: str | Iterable[str]) -> tuple[str, ...]:
    return (fields,) if isinstance(fields, str) else tuple(fields)


def is_within(name: str, groups: Iterable[str]) -> bool:
    return any(name == group or name.startswith(f"{group}/") for group in groups)


def overlaps(name: str, others: Iterable[str]) -> bool:
    """Whether this field or group is one of the others, lies in one, or holds one."""
    return any(is_within(name, [other]) or is_within(other, [name]) for other in others)


def unique_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Keeps each name, except that a repeat gets the suffix ~2, ~3 and so on."""
    wanted, used, result = list(names), set(taken), []
    reserved = set(wanted)
    for name in wanted:
        candidate, number = name, 1
        while candidate in used or (number > 1 and candidate in reserved):
            number += 1
            candidate = f"{name}~{number}"
        used.add(candidate)
        result.append(candidate)
    return result


def nested(columns: Mapping[Path, Any]) -> dict[Any, Any]:
    """The tree with these leaves. A group whose keys are all numbers is a tuple."""

    def finished(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        children = {key: finished(value) for key, value in tree.items()}
        return (
            tuple(map(children.get, range(len(children)))) if set(children) == set(range(len(children))) else children
        )

    root: dict[Any, Any] = {}
    for (*way, last), column in columns.items():
        group = root
        for key in way:
            group = group.setdefault(key, {})
        group[last] = column
    return dict(finished(root))
