"""Holds the templates for paths in info.json against the files that are there."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from beam_envlog._formats.lerobot import _layouts, _meta
from beam_envlog._formats.lerobot._findings import Findings
from beam_envlog._system import _files

_MOST_NAMES = 6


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
