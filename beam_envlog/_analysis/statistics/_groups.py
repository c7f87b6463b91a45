"""How often each text, label or metadata value occurs, how numeric metadata is spread, and what each source and split
holds.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from beam_envlog._model import _tree
from beam_envlog._model._block import Block
from beam_envlog._model._columns import Array
from beam_envlog._model._legend import METADATA
from beam_envlog._model._numbers import Numbers

_MOST_VALUES = 2000  # Past this many different values in a field, the rarest are forgotten.
_LISTED_VALUES = 20
_LONGEST_VALUE = 200
_MOST_FIELDS = _MOST_GROUPS = 1000
_EXACT_EPISODES = 1 << 14
_OTHERS = "(others)"


class Values:
    def __init__(self) -> None:
        self.counts: dict[str, Counter[str]] = {}
        self.totals: Counter[str] = Counter()
        self.numbers: dict[str, Numbers] = {}  # These are of the metadata.

    def add_column(self, name: str, column: Array, labels: tuple[str, ...]) -> None:
        if column.ndim == 1 and (labels or column.dtype == object):
            self._add(name, Counter(value for value in column.tolist() if isinstance(value, str) or labels), labels)

    def add_metadata(self, block: Block) -> None:
        found: dict[_tree.Path, list[Any]] = {}
        for metadata in block.values("metadata"):
            for path, value in _tree.leaves(metadata, (METADATA,)) if metadata is not None else ():
                found.setdefault(path, []).append(value)
        for path, values in found.items():
            labels = block.legend.note(name := _tree.name_of(path)).labels
            self._add(
                name, Counter(own for own in values if isinstance(own, str | int | np.integer | np.bool_)), labels
            )
            if not labels and (numeric := list(filter(_is_number, values))):
                (numbers := Numbers((), _EXACT_EPISODES)).add(np.array(numeric, float))
                self._absorb_numbers(name, numbers)

    def _absorb_numbers(self, name: str, numbers: Numbers) -> None:
        if name in self.numbers or len(self.numbers) < _MOST_FIELDS:
            self.numbers[name] = self.numbers.get(name, Numbers((), _EXACT_EPISODES)).merged(numbers)

    def _add(self, name: str, counts: Counter[Any], labels: tuple[str, ...]) -> None:
        named: Counter[str] = Counter()
        for value, count in counts.items():
            is_label = isinstance(value, int | np.integer) and 0 <= value < len(labels)
            named[labels[value] if is_label else str(value)[:_LONGEST_VALUE]] += count
        self.absorb(name, named, named.total())

    def absorb(self, name: str, counts: Counter[str], total: int) -> None:
        if total and (name in self.counts or len(self.counts) < _MOST_FIELDS):
            self.counts.setdefault(name, Counter()).update(counts)
            self.totals[name] += total
            if len(self.counts[name]) > 2 * _MOST_VALUES:
                self.counts[name] = Counter(dict(self.counts[name].most_common(_MOST_VALUES)))

    def merge(self, other: "Values") -> None:
        for name, counts in other.counts.items():
            self.absorb(name, counts, other.totals[name])
        for name, numbers in other.numbers.items():
            self._absorb_numbers(name, numbers)

    def of_metadata(self) -> dict[str, Any]:
        return {name: numbers.result() for name, numbers in sorted(self.numbers.items())}

    def result(self) -> dict[str, Any]:
        found = {}
        for name, counts in sorted(self.counts.items()):
            listed = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_LISTED_VALUES])
            found[name] = {"counts": listed, "others": self.totals[name] - sum(listed.values())}
        return found


def _is_number(value: Any) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool) and value.bit_length() <= 64
    return isinstance(value, float | np.floating | np.integer)


class Groups:
    """Returns and lengths, by the value of one fact."""

    def __init__(self, fact: str) -> None:
        self._fact = fact
        self.numbers: dict[str, Numbers] = {}

    def add(self, block: Block) -> None:
        names = block.fact(self._fact)
        for name in set(block.values(self._fact)) - {None, ""}:
            numbers = Numbers((2,), 256)
            numbers.add(np.stack([block.fact("total_reward"), block.lengths], axis=1)[names == name])
            self.absorb([(name, numbers)])

    def absorb(self, groups: Iterable[tuple[str, Numbers]]) -> None:
        for name, numbers in groups:
            name = name if name in self.numbers or len(self.numbers) < _MOST_GROUPS else _OTHERS
            self.numbers[name] = self.numbers.get(name, Numbers((2,), 256)).merged(numbers)

    def result(self) -> dict[str, Any]:
        found = {}
        for name, numbers in sorted(self.numbers.items()):
            summary, episodes = numbers.result(), int(numbers.count[1])
            both = {
                key: {m: summary[m][place] for m in ("mean", "std", "min", "max")}
                for place, key in enumerate(("return", "length"))
            }
            found[name] = {"episodes": episodes, "steps": round(numbers.mean[1] * episodes), **both}
        return found
