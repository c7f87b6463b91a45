"""How episodes are dealt into splits and files."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog._model._episode import Episode, split_id
from beam_envlog.errors import UsageError

DEFAULT_SPLIT = "train"
DEFAULT_FILE_BYTES = 512 << 20


def stable_fraction(episode: Episode, salt: str) -> float:
    """A number in [0, 1) that depends on the id alone. The pieces of a cut episode share it."""
    name = f"{salt}\0{split_id(episode.id)[0]}".encode(errors="surrogatepass")
    return (int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little") >> 11) / 2**53


def checked_split_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", name) or name == "all":  # TFDS reserves "all"
        raise UsageError(f"{name!r} cannot name a split. Use letters, digits and underscores, and not 'all'.")
    return name


@dataclass(frozen=True)
class Sharding:
    num_shards: int | None = None
    shard_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    splits: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if self.num_shards is not None and self.shard_size is not None:
            raise UsageError("Give a number of shards or a shard size, not both.")
        for name in ("num_shards", "shard_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"{name} must be 1 or more, not {value}.")
        if self.splits is not None:
            shares = [self.splits[checked_split_name(name)] for name in self.splits]
            if not all(share > 0 for share in shares) or not math.isclose(sum(shares), 1, abs_tol=1e-6):
                raise UsageError(f"The splits' shares must be positive and add up to 1, not {dict(self.splits)}.")

    @property
    def regroups(self) -> bool:
        """Whether the files can only be laid out once every episode is known."""
        return self.shuffle or self.num_shards is not None or self.shard_size is not None

    def split_of(self, episode: Episode) -> str:
        if self.splits is None:
            return episode._provenance.split or DEFAULT_SPLIT
        # By name, so that the order in which splits are written down changes nothing.
        names, fraction = sorted(self.splits), stable_fraction(episode, "split")
        limits = itertools.accumulate(self.splits[name] for name in names)
        return next((name for name, limit in zip(names, limits) if fraction < limit), names[-1])

    def order(self, indices: Array, first_steps: Array) -> Array:
        """The permutation that puts episodes in their final order. Any subset keeps its relative order."""
        if not self.shuffle:
            return np.lexsort((first_steps, indices))
        seed = _scramble(np.array([self.seed % 2**64], np.uint64))
        keys = _scramble(_scramble(seed ^ indices.astype(np.uint64)) ^ first_steps.astype(np.uint64))
        return np.lexsort((first_steps, indices, keys))

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"splits": self.splits and dict(self.splits)}


def _scramble(values: Array) -> Array:
    """SplitMix64's finaliser."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))
