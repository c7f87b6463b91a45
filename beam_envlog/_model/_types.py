"""The types of fields, and the rules by which two of them become one."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_envlog._model._tree import Path, Tree, key_order
from beam_envlog._system._limits import MAX_SPARSE_KEYS
from beam_envlog.errors import UsageError


@dataclass(frozen=True, slots=True)
class Leaf:
    """The type of one field."""

    kind: str  # It is "number", "text", "bytes", "image" (kept encoded), "json", or "none" if no row has a value.
    shape: tuple[int | None, ...] = ()  # None where the length varies
    seen: frozenset[str] = frozenset()  # These are the names of dtypes, or for JSON the types that led to it.
    nullable: bool = False
    jagged: bool = False  # Lengths vary even inside one value.
    bits: int = 32  # The smallest float that holds every value exactly has this many. It is 128 if float64 does not.
    encoding: str = ""  # Images have one if they all agree.

    @property
    def dtype(self) -> np.dtype[Any]:
        return _promoted(self.seen) if self.kind in ("number", "image") else np.dtype(object)

    @property
    def dense(self) -> bool:
        """Whether a column is one array `[rows, *shape]`, rather than an object array of one value a row."""
        return self.kind in ("number", "text", "bytes") and not self.nullable and None not in self.shape

    @property
    def label(self) -> str:
        name = self.dtype.name if self.kind in ("number", "image") else self.kind
        return f"{name}[{', '.join(str('?' if size is None else size) for size in self.shape)}]" if self.shape else name


@dataclass(frozen=True, slots=True)
class Struct:
    """The type of a dict or tuple. Keys are in `key_order`."""

    is_tuple: bool
    fields: tuple[tuple[Any, "Type"], ...]


Type = Leaf | Struct
NONE = Leaf("none", nullable=True)


@functools.lru_cache(maxsize=1024)
def _promoted(names: frozenset[str]) -> np.dtype[Any]:
    return np.result_type(*sorted(names))


def struct(fields: dict[Any, Type], is_tuple: bool = False) -> Type:
    """Fields of type NONE are left out."""
    kept = tuple((key, fields[key]) for key in sorted(fields, key=key_order) if fields[key] != NONE)
    return Struct(is_tuple, kept) if kept else NONE


def _labels(type_: Type) -> frozenset[str]:
    if isinstance(type_, Struct):
        return frozenset(["tuple" if type_.is_tuple else "dict"])
    return type_.seen if type_.kind == "json" else frozenset([type_.label])


def _nullable(type_: Type) -> Type:
    if isinstance(type_, Struct):
        return Struct(type_.is_tuple, tuple((key, _nullable(child)) for key, child in type_.fields))
    return type_ if type_.nullable else replace(type_, nullable=True)


def _may_be_null(type_: Type) -> bool:
    return all(_may_be_null(child) for _, child in type_.fields) if isinstance(type_, Struct) else type_.nullable


@functools.lru_cache(maxsize=4096)
def union(a: Type, b: Type) -> Type:
    """The type that holds the values of both, unchanged."""
    if a == b:
        return a
    if a == NONE or b == NONE:
        return _nullable(b if a == NONE else a)
    if isinstance(a, Struct) and isinstance(b, Struct) and a.is_tuple == b.is_tuple:
        left, right = dict(a.fields), dict(b.fields)
        if len(left) >= MAX_SPARSE_KEYS > 100 * len(right) and (new := right.keys() - left.keys()):
            raise UsageError(
                f"A group has over {MAX_SPARSE_KEYS:,} keys that each occur in few episodes, such as "
                f"{new.pop()!r}, and "
                "each would be a column of every row. Name the other fields with `fields=`."
            )
        return struct({key: union(left.get(key, NONE), right.get(key, NONE)) for key in left | right}, a.is_tuple)
    if isinstance(a, Leaf) and isinstance(b, Leaf) and (leaf := _common_leaf(a, b)):
        return leaf
    return Leaf("json", seen=_labels(a) | _labels(b), nullable=_may_be_null(a) or _may_be_null(b))


def union_of(types: Iterable[Type]) -> Type:
    result = None
    for type_ in types:
        result = type_ if result is None else union(result, type_)
    return result or NONE


def _common_leaf(a: Leaf, b: Leaf) -> Leaf | None:
    kind = "number" if {a.kind, b.kind} == {"number", "image"} else a.kind if a.kind == b.kind else None
    if kind is None or len(a.shape) != len(b.shape):
        return None
    if kind == "image" and a.dtype != b.dtype:  # A file does not say its dtype, and a column has only one.
        kind = "number"
    leaf = Leaf(
        kind,
        tuple(left if left == right else None for left, right in zip(a.shape, b.shape)),
        a.seen | b.seen,
        a.nullable or b.nullable,
        a.jagged or b.jagged,
        max(a.bits, b.bits),
        a.encoding if a.encoding == b.encoding and kind == "image" else "",
    )
    return None if kind == "number" and leaf.bits > 64 and leaf.dtype.kind == "f" else leaf


def leaf_types(type_: Type, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(type_, Struct):
        for key, child in type_.fields:
            yield from leaf_types(child, (*path, key))
    elif type_ != NONE:
        yield path, type_


def build_tree(type_: Type, column: Callable[[Path, Leaf], Any], path: Path = ()) -> Tree:
    """Nests one column for each of the type's fields."""
    if isinstance(type_, Leaf):
        return None if type_ == NONE else column(path, type_)
    built = {key: build_tree(child, column, (*path, key)) for key, child in type_.fields}
    return tuple(built.get(position) for position in range(max(built) + 1)) if type_.is_tuple else built


def map_types(function: Callable[[Path, Leaf], Type], type_: Type, path: Path = ()) -> Type:
    if isinstance(type_, Leaf):
        return NONE if type_ == NONE else function(path, type_)
    return struct({key: map_types(function, child, (*path, key)) for key, child in type_.fields}, type_.is_tuple)


def to_json(type_: Type, exact: bool = False) -> dict[str, Any]:
    """With `exact`, it also holds what a later union needs."""
    if isinstance(type_, Struct):
        fields = [[_key_to_json(key), to_json(child, exact)] for key, child in type_.fields]
        return {"tuple" if type_.is_tuple else "dict": fields}
    described: dict[str, Any] = {"kind": type_.kind, "shape": list(type_.shape)}
    if type_.kind in ("number", "image"):
        described["dtype"] = type_.dtype.name
    optional: dict[str, Any] = {"nullable": type_.nullable, "jagged": type_.jagged, "encoding": type_.encoding}
    optional |= {"bits": type_.bits, "seen": sorted(type_.seen)} if exact else {}
    return described | {name: value for name, value in optional.items() if value}


def from_json(described: dict[str, Any]) -> Type:
    if "kind" not in described:
        ((container, fields),) = described.items()
        return struct({_key_from_json(key): from_json(child) for key, child in fields}, container == "tuple")
    if described["kind"] == "none":
        return NONE
    return Leaf(
        described["kind"],
        tuple(described["shape"]),
        frozenset(described.get("seen") or ([np.dtype(described["dtype"]).name] if "dtype" in described else [])),
        described.get("nullable", False),
        described.get("jagged", False),
        described.get("bits", 32),
        described.get("encoding", ""),
    )


def _key_to_json(key: Any) -> Any:
    if isinstance(key, tuple):
        return [_key_to_json(item) for item in key]
    return {"hex": key.hex()} if isinstance(key, bytes) else key.item() if isinstance(key, np.generic) else key


def _key_from_json(key: Any) -> Any:
    if isinstance(key, list):
        return tuple(_key_from_json(item) for item in key)
    return bytes.fromhex(key["hex"]) if isinstance(key, dict) else key
