"""The first pass of `diff`: a number for each field of each episode, which is equal where what is stored is."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_envlog._analysis.difference import _values
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage
from beam_envlog._model._schema import Schema

ABSENT = 0  # This is the digest of a field that an episode lacks.


@dataclass
class Digests:
    """Of some episodes of one side. Each of `runs` has their indices and, by name, a digest for each."""

    ids: dict[int, str] = field(default_factory=dict)
    runs: list[tuple[Array, dict[str, Array]]] = field(default_factory=list)
    schema: Schema | None = None
    meanings: dict[int, dict[str, Any]] = field(default_factory=dict)  # The episodes of a run share one.
    tasks: dict[int, str | list[str]] = field(default_factory=dict)

    def add(self, block: Block) -> None:
        for group in block.groups():
            self._note(group.schema)
        self.ids.update(zip(block.values("index"), block.ids))
        for run in block.runs():
            edges = run.bounds.tolist()
            digests = {name: _of_column(column, edges) for name, column in _values.columns_of(run).items()}
            singles = _values.single_values(run)
            for name in {name for own in singles for name in own}:
                digests[name] = _as_numbers(_digest(own[name]) if name in own else bytes(8) for own in singles)
            self.runs.append((run.fact("index"), digests))
            self.meanings |= dict.fromkeys(run.values("index"), _values.meaning_of(run))
            self.tasks |= _values.tasks_of(run)

    def _note(self, schema: Schema | None) -> None:
        if schema and schema != self.schema:
            self.schema = self.schema.union(schema) if self.schema else schema

    def merge(self, other: "Digests") -> None:
        self.ids |= other.ids
        self.runs += other.runs
        self.meanings |= other.meanings
        self.tasks |= other.tasks
        self._note(other.schema)

    @property
    def names(self) -> set[str]:
        return {name for _, digests in self.runs for name in digests}

    def of_field(self, name: str, indices: Array) -> Array:
        table = np.full(max(self.ids, default=0) + 1, ABSENT, np.uint64)
        for own, digests in self.runs:
            table[own] = digests.get(name, ABSENT)
        return np.asarray(table[indices])


def _as_numbers(digests: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(digests), np.uint64)


def _of_column(column: Array, edges: list[int]) -> Array:
    if column.dtype == object:
        return _as_numbers(_digest(column[start:stop]) for start, stop in zip(edges, edges[1:]))  # noqa: RUF007
    heading, rows = hashlib.sha256(f"{column.dtype.str}{column.shape[1:]}".encode()), np.ascontiguousarray(column)
    content, width = rows.ravel().view(np.uint8).data, rows[:1].nbytes

    def digest(start: int, stop: int) -> bytes:
        own = heading.copy()
        own.update(content[start * width : stop * width])
        return own.digest()[:8]

    return _as_numbers(map(digest, edges, edges[1:]))


def _digest(value: Any) -> bytes:
    _update(digest := hashlib.sha256(), value)
    return digest.digest()[:8]


def _update(digest: Any, value: Any) -> None:
    if isinstance(value, EncodedImage):
        digest.update(f"{value.dtype}{value.shape}".encode() + value.stored_digest())
    elif isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(f"{value.dtype.str}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, dict):
        _update(digest, list(value.items()))
    elif isinstance(value, np.ndarray | list | tuple):
        items = list(value.flat if isinstance(value, np.ndarray) else value)
        digest.update(f"[{getattr(value, 'shape', len(items))}".encode())
        for item in items:
            _update(digest, item)
    else:
        digest.update(repr(value.item() if isinstance(value, np.generic) else value).encode() + b"\0")
