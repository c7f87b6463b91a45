"""Faults in a dataset's metadata. Readers warn of those that its rows settle, and `verify` lists all."""

from collections import Counter

from beam_envlog._formats._losses import Loss
from beam_envlog._system import _files


class Findings:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._texts: dict[tuple[str, str], str] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._losses: list[Loss] = []

    def add(self, path: str, text: str, kind: str = "") -> None:
        """Of several findings of one kind in one file, the first stands for all."""
        self._texts.setdefault((path, kind or text), text)
        self._counts[path, kind or text] += 1

    def add_loss(self, path: str, text: str) -> None:
        self._losses.append(Loss(f"{_files.shown(_files.join(self._folder, path))}: {text}"))

    def messages(self) -> list[str]:
        settled = [
            f"{_files.shown(_files.join(self._folder, key[0]))}: {text}"
            + f" There are {self._counts[key] - 1:,} more like this." * (self._counts[key] > 1)
            for key, text in self._texts.items()
        ]
        return [*self._losses, *settled]
