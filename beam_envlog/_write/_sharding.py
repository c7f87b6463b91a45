"""How episodes are dealt into splits and files."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._facts import DEFAULT_SPLIT
from beam_envlog._system._flags import COUNT, EXPRESSION, SIZE, SWITCH, Flag, pairs
from beam_envlog._write import _splitting
from beam_envlog._write._roster import UNNAMED, Roster
from beam_envlog._write._splitting import BY_ID, BY_KEY, DrawSplits
from beam_envlog.errors import UsageError
from beam_envlog.operations._picking._filtering import SEED

_SHARES = "train=0.9,val=0.1"


def checked_split_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", name) or name == "all":  # TFDS reserves "all"
        raise UsageError(f"{name!r} cannot name a split. Use letters, digits and underscores, and not 'all'.")
    return name


def _option(flag: Flag, default: Any = None) -> Any:
    return field(default=default, metadata={"flag": flag})


@dataclass(kw_only=True, eq=False, repr=False)
class ShardingOptions:
    """The arguments that every writer takes for this, each with its flag. The Beam sinks inherit them."""

    num_shards: int | None = _option(Flag("--num-shards", COUNT, "Write exactly N balanced files for each split."))
    shard_size: int | None = _option(Flag("--shard-size", SIZE, "Write files of about this size, such as 200MB."))
    shuffle: bool = _option(Flag("--shuffle", SWITCH, "Write the episodes in a random order."), False)
    seed: int = _option(SEED, 0)
    splits: Mapping[str, float] | None = _option(
        Flag("--split", pairs("SHARES", float, _SHARES), f"Draw splits by the episodes' keys: {_SHARES}.", "splits")
    )
    split_by: str | None = _option(
        Flag(
            "--split-by", EXPRESSION, "Draw by this instead, such as metadata.scene or id. Equal values stay together."
        )
    )


FLAGS: tuple[Flag, ...] = tuple(option.metadata["flag"] for option in fields(ShardingOptions))


@dataclass(kw_only=True)
class Sharding(ShardingOptions):
    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Sharding":
        """Takes its own from among other arguments."""
        return cls(**{option.name: arguments[option.name] for option in fields(cls) if option.name in arguments})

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
        if self.split_by is not None:
            if not isinstance(self.split_by, str):
                raise UsageError(f"`split_by=` is an expression, such as 'metadata.scene', not {self.split_by!r}.")
            if self.splits is None:
                raise UsageError("`split_by=` says what splits are drawn by. Give their shares too, with `splits=`.")
            self.split_by = self.split_by.strip()
            self.operations()

    def operations(self) -> list[DrawSplits]:
        """They follow those of the recipe."""
        if self.splits is None or self.split_by in (None, BY_KEY, BY_ID):
            return []
        assert self.split_by is not None
        return [DrawSplits(dict(self.splits), self.split_by)]

    @property
    def regroups(self) -> bool:
        """Whether the files can only be laid out once every episode is known."""
        return self.shuffle or self.num_shards is not None or self.shard_size is not None

    def by_split(self, block: Block) -> Iterator[tuple[str, Block]]:
        if self.splits is None or self.split_by not in (None, BY_KEY, BY_ID):
            own = [split or DEFAULT_SPLIT for split in block.values("split")]
        else:
            own = _splitting.drawn(self.splits, self.split_by or BY_KEY, block)
        for name in (names := sorted(set(own))):
            part = block if len(names) == 1 else block.take([slot for slot, split in enumerate(own) if split == name])
            yield checked_split_name(name), part

    def order(self, roster: Roster) -> Array:
        """The permutation that puts episodes in their final order. Any subset keeps its relative order."""
        if not self.shuffle:
            is_sorted = (roster.indices[1:] > roster.indices[:-1]).all()
            return np.arange(len(roster.indices)) if is_sorted else np.lexsort(roster.ranks)
        seed = _scramble(np.array([self.seed % 2**64], np.uint64))
        names = np.where(roster.copies == UNNAMED, roster.names, 0).astype(np.uint64)
        draws = _scramble(seed ^ roster.indices.astype(np.uint64) ^ names)
        return np.lexsort((*roster.ranks, _scramble(draws ^ np.maximum(roster.first_steps, 0).astype(np.uint64))))

    def as_json(self) -> dict[str, Any]:
        layout = {name: value for name, value in vars(self).items() if name not in ("splits", "split_by")}
        drawing = {"split_by": self.split_by or BY_KEY} if self.splits else {}
        return layout | {"splits": self.splits and dict(self.splits)} | drawing


def _scramble(values: Array) -> Array:
    """SplitMix64's finaliser."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))
