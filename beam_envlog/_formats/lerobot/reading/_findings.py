"""Faults in a dataset's metadata. Readers warn of those that its rows settle, and `verify` lists all."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from beam_envlog._formats._reader import Loss
from beam_envlog._formats.lerobot import _layouts
from beam_envlog._formats.lerobot.reading import _meta
from beam_envlog._system import _files

_MOST_NAMES = 6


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


def _matches(template: str, files: Collection[str]) -> int:
    """How many files it can lead to."""
    pieces = re.split(r"{[^{}]*}", template.removeprefix("./"), maxsplit=_MOST_NAMES)
    pattern = re.compile("[^/]+".join(map(re.escape, pieces)))
    return sum(map(bool, map(pattern.fullmatch, files)))


def mended(folder: str, info: Mapping[str, Any], files: Collection[str], findings: Findings) -> dict[str, Any]:
    """The version's usual template takes the place of one that leads to fewer files."""
    is_v3, checked = _meta.is_v3(info), dict(info)
    names = ("chunk_index", "file_index") if is_v3 else ("episode_chunk", "episode_index")
    templates = zip(("data_path", "video_path"), _layouts.LAYOUTS["3.0" if is_v3 else "2.1"])
    for key, usual in list(templates)[: 1 + bool(_meta.cameras(info))]:
        stated = info.get(key, usual)
        with _meta.about(_files.join(folder, _layouts.INFO)):
            for camera in _meta.cameras(info) or [""]:
                _layouts.filled(stated, video_key=camera, **dict.fromkeys(names, 0))
        if key not in info or (stated != usual and _matches(usual, files) > _matches(stated, files)):
            findings.add(_layouts.INFO, f"its {key} is {info.get(key)!r}, and the files lie at {usual}, which is read.")
            checked[key] = usual
    return checked
