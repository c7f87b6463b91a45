"""Stable numbers drawn from an episode's id or from its steps."""

import hashlib
from typing import Any

import numpy as np

from beam_envlog._model import _facts, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._images import EncodedImage


def hash_names(names: list[str], salt: str = "") -> Array:
    blake2b, prefix = hashlib.blake2b, f"{salt}\0"
    digests = [blake2b((prefix + name).encode(errors="surrogatepass"), digest_size=8).digest() for name in names]
    return np.frombuffer(b"".join(digests), "<u8")


def with_folders(id: str, source: str) -> list[str]:
    """The parts of an id, after all the folders above it. Any end of these names the episode too."""
    parts, folders = id.split("/"), source.replace("\\", "/").rstrip("/").split("/")
    for shared in range(min(len(parts), len(folders)), 0, -1):
        if folders[-shared:] == parts[:shared]:
            return folders[:-shared] + parts
    return folders + parts


def drawing_names(block: Block) -> list[str]:
    """What pieces and copies of an episode share. One without a name of its own goes by its steps."""
    names = [_facts.split_copy(name)[0] if "~" in name else name for name in block.plain_ids]
    if len(unnamed := np.flatnonzero(~block.fact("is_named"))):
        for slot, digest in zip(unnamed.tolist(), step_digests(block.take(unnamed))):
            names[slot] = digest.hex()
    return names


def stable_fractions(block: Block, salt: str) -> Array:
    """For each episode a number in [0, 1) that depends on its id alone."""
    return fractions_of(drawing_names(block), salt)


def fractions_of(names: list[str], salt: str) -> Array:
    return np.asarray((hash_names(names, salt) >> np.uint64(11)) / 2**53)


def step_digests(block: Block) -> list[bytes]:
    """Sixteen bytes for each episode, which are equal only if its steps are."""
    digests = []
    for run in block.runs():
        leaves = sorted(_tree.leaves(run.columns), key=lambda leaf: repr(leaf[0]))
        heading = hashlib.sha256(repr([(path, c.dtype.str, c.shape[1:]) for path, c in leaves]).encode())
        table = [column for _, column in leaves if column.dtype != object and column[:1].nbytes < 1024]
        others = [column for _, column in leaves if column.dtype == object or column[:1].nbytes >= 1024]
        # Narrow fields side by side make one update for each episode.
        rows = np.concatenate([np.zeros((run.num_rows, 0), np.uint8), *map(row_bytes, table)], axis=1)
        edges = run.bounds.tolist()
        for start, stop in zip(edges, edges[1:]):  # noqa: RUF007
            digest = heading.copy()
            digest.update(rows[start:stop].ravel().data)
            for column in others:
                _update(digest, column[start:stop])
            digests.append(digest.digest()[:16])
    return digests


def row_bytes(column: Array) -> Array:
    return np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)


def _update(digest: Any, value: Any) -> None:
    if isinstance(value, np.ndarray | np.generic):
        digest.update(f"{value.dtype.str}{value.shape}".encode())
        if value.dtype != object:
            digest.update(np.ascontiguousarray(value).ravel().view(np.uint8).data)
        for item in value.flat if value.dtype == object else ():
            _update(digest, item)
    else:
        content = value.data if isinstance(value, EncodedImage) else repr(value).encode()
        digest.update(len(content).to_bytes(8) + content)
