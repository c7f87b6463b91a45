"""Faults in a dataset's metadata that its rows settle. Readers warn of them, and `verify` lists them."""

from collections import Counter

from beam_envlog._system import _files


class Findings:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._texts: dict[tuple[str, str], str] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, path: str, text: str, kind: str = "") -> None:
        """Of several findings of one kind in one file, the first stands for all."""
        self._texts.setdefault((path, kind or text), text)
        self._counts[path, kind or text] += 1

    def messages(self) -> list[str]:
        return [
            f"{_files.shown(_files.join(self._folder, key[0]))}: {text}"
            + f" There are {self._counts[key] - 1:,} more like this." * (self._counts[key] > 1)
            for key, text in self._texts.items()
        ]
