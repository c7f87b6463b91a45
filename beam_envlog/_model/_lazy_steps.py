"""An episode's steps as users see them, when some of its columns are pictures that are still encoded."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _columns, _stand_ins, _tree
from beam_envlog._model._columns import Array
from beam_envlog._model._tree import ReadOnlyDict, Tree


class _Pictures(np.lib.mixins.NDArrayOperatorsMixin):
    """Holds a column's place until its pixels are asked for.

    Compiled code, such as dm-tree, can take this out of a dict without asking. It then acts as the array would.
    """

    def __init__(self, name: str, encoded: Array) -> None:
        self.name, self.encoded = name, encoded
        self.decoded: Array | None = None

    def pixels(self) -> Array:
        if self.decoded is None:
            self.decoded = _columns.decoded(self.encoded, self.name)
        return self.decoded

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.pixels(), dtype) if copy else np.asarray(self.pixels(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_opened, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.pixels(), name)

    def __getitem__(self, key: Any) -> Any:
        return self.pixels()[key]

    def __len__(self) -> int:
        return len(self.encoded)

    def __reduce__(self) -> Any:
        return self.pixels().__reduce__()

    def __repr__(self) -> str:
        return f"<{len(self):,} pictures, not yet decoded>" if self.decoded is None else repr(self.decoded)


class _Withheld(_Pictures):
    """A column of stand-ins. It passes for an array, so that a function can hand it on, and raises when it is used."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.encoded[0].shape) if _columns.is_regular(self.encoded) else self.pixels().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.encoded[0].dtype) if _columns.is_regular(self.encoded) else self.pixels().dtype

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self.pixels()


def _opened(value: Any) -> Any:
    return value.pixels() if type(value) is _Pictures else value


class _LazyDict(ReadOnlyDict):
    def __getitem__(self, key: Any) -> Any:
        return _opened(super().__getitem__(key))

    def __iter__(self) -> Iterator[Any]:
        # Without a method of its own here, `dict(steps)` and `{**steps}` would bypass `__getitem__`.
        return super().__iter__()

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def __or__(self, other: Any) -> Any:
        return dict(self) | other


class _LazyTuple(tuple[Any, ...]):
    __slots__ = ()

    def __getitem__(self, position: Any) -> Any:
        found = super().__getitem__(position)
        return tuple(map(_opened, found)) if isinstance(position, slice) else _opened(found)

    def __iter__(self) -> Iterator[Any]:
        return map(_opened, super().__iter__())

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def lazy_steps(tree: Tree, path: _tree.Path = ()) -> Tree:
    """Read-only steps, in which each column of pictures is decoded when it is first taken out."""
    if isinstance(tree, dict | tuple):
        children = {key: lazy_steps(child, (*path, key)) for key, child in _tree.children(tree)}
        is_lazy = any(isinstance(child, _Pictures) for child in children.values())
        if isinstance(tree, tuple):
            return (_LazyTuple if is_lazy else tuple)(children.values())
        return (_LazyDict if is_lazy else ReadOnlyDict)(children)
    if tree is None or not _columns.is_encoded(tree):
        return tree
    return (_Withheld if type(tree[0]) is _stand_ins.StandIn else _Pictures)(_tree.name_of(path), tree)


def encoded_again(given: Tree, shown: Tree) -> Tree:
    """Steps that a user gives back, with the encoded pictures in place of those of `shown`. It decodes nothing."""
    looked_at = {id(own.decoded): own.encoded for own in _all_pictures(shown) if own.decoded is not None}

    def restored(tree: Tree) -> Tree:
        if isinstance(tree, _Pictures):
            return tree.encoded
        if isinstance(tree, Mapping):
            return {key: restored(child) for key, child in _stored_children(tree)}
        if isinstance(tree, tuple):
            return tuple(restored(child) for _, child in _stored_children(tree))
        return looked_at.get(id(tree), tree)

    return restored(given)


def _stored_children(tree: Tree) -> Any:
    if isinstance(tree, tuple):
        return enumerate(tuple.__iter__(tree))
    return dict.items(tree) if isinstance(tree, _LazyDict) else tree.items()


def _all_pictures(tree: Tree) -> Iterator[_Pictures]:
    if isinstance(tree, _Pictures):
        yield tree
    elif isinstance(tree, dict | tuple):
        for _, child in _stored_children(tree):
            yield from _all_pictures(child)
