"""Reads what a LeRobot dataset says of itself, in either version."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._manifest import read_json
from beam_envlog._formats._shared._pointers import refuse_pointer
from beam_envlog._formats.lerobot import _layouts
from beam_envlog._formats.lerobot._features import TASK, TASK_INDEX
from beam_envlog._system import _files
from beam_envlog._system.stores._store import Entry, is_access_error
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError, Error, UsageError, _MalformedError


class Listed(NamedTuple):
    """An episode, and where it is."""

    number: int
    length: int
    data: str
    first_row: int  # This counts within the data file.
    videos: dict[str, tuple[str, float]]  # Each camera has its file, and the time at which the episode starts there.


@contextlib.contextmanager
def about(location: str, remedy: str = ". Restore it, or download it again.") -> Iterator[None]:
    """Whatever goes wrong in here is damage to this file."""
    name = _files.shown(location)
    try:
        yield
    except Error:
        raise
    except FileNotFoundError:
        raise DamageError(f"{name}: missing{remedy}") from None
    except (OSError, pa.ArrowException, LookupError, TypeError, ValueError, AttributeError, _MalformedError) as error:
        if is_access_error(error):
            raise
        refuse_pointer(location)
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        cause = (
            cause if isinstance(error, _MalformedError) else f"it is damaged, or an entry is missing or wrong ({cause})"
        )
        raise DamageError(f"{name}: {cause}{remedy}") from None


def unread_version(folder: str, version: str) -> UsageError:
    is_old = version.lstrip("v").startswith(("0", "1"))
    remedy = "Convert it to v2 with LeRobot's own script" if is_old else "Upgrade beam_envlog"
    return UsageError(
        f"{_files.shown(folder)}: this is a LeRobot {version} dataset, and v2.0 to v3.0 are read. {remedy}."
    )


def read_info(folder: str) -> dict[str, Any]:
    location = _files.join(folder, _layouts.INFO)
    with about(location):
        info = dict(read_json(location))
        version = str(info["codebase_version"])
        if not re.fullmatch(r"v?(2\.[01]|3\.0)", version):
            raise unread_version(folder, version)
        if not 0 < info["fps"] < math.inf or not all(isinstance(f["dtype"], str) for f in info["features"].values()):
            raise _MalformedError("its fps or its features are wrong")
    return info


def is_v3(info: Mapping[str, Any]) -> bool:
    return str(info["codebase_version"]).lstrip("v").startswith("3")


def cameras(info: Mapping[str, Any]) -> list[str]:
    return [key for key, feature in info["features"].items() if feature["dtype"] == VIDEO]


def _lines(location: str) -> list[Any]:
    return [json.loads(line) for line in _files.read(location).decode("utf-8-sig").split("\n") if line.strip()]


def _rows(location: str) -> list[dict[str, Any]]:
    with _files.open_for_reading(location) as source:
        file = pq.ParquetFile(source)
        wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/") and name != "tasks"]
        return list(file.read(wanted, use_threads=False).to_pylist())


def read_tasks(folder: str, in_table: bool) -> dict[int, str]:
    location = _files.join(folder, _layouts.TASK_TABLE if in_table else _layouts.TASK_LINES)
    with about(location):
        rows = _rows(location) if in_table else _lines(location)
        return {int(row[TASK_INDEX]): str(row[TASK] if TASK in row else row["__index_level_0__"]) for row in rows}


def read_episodes(folder: str, info: Mapping[str, Any], files: Mapping[str, Entry]) -> list[Listed]:
    """In the order of their numbers."""
    names = [_layouts.EPISODE_LINES]
    if is_v3(info):
        names = [
            name for name in sorted(files) if re.fullmatch(rf"{_layouts.EPISODE_TABLES}[^/]+/[^./][^/]*\.parquet", name)
        ]
        names = names or ([_layouts.numbered(_layouts.EPISODE_TABLE, 0)] if info.get("total_episodes") else [])

    def read(name: str) -> list[Listed]:
        with about(location := _files.join(folder, name)):
            rows = _rows(location) if is_v3(info) else _lines(location)
            with about(_files.join(folder, _layouts.INFO)):
                _check_templates(info)
            return [_listed(row, info) for row in rows]

    episodes = [episode for listed in _files.in_parallel(read, names) for episode in listed]
    starts: dict[str, int] = {}
    for episode in episodes:
        starts[episode.data] = min(starts.get(episode.data, episode.first_row), episode.first_row)
    return sorted((e._replace(first_row=e.first_row - starts[e.data]) for e in episodes), key=lambda e: e.number)


def _check_templates(info: Mapping[str, Any]) -> None:
    _layouts.numbered(info["data_path"], 0)
    for key in cameras(info):
        _layouts.numbered(info["video_path"], 0, key)


def _listed(row: Mapping[str, Any], info: Mapping[str, Any]) -> Listed:
    number, length = int(row["episode_index"]), int(row["length"])
    if length < 0:
        raise _MalformedError(f"episode {number} has the length {length}")

    def path(template: str, prefix: str, key: str = "") -> str:
        if is_v3(info):
            place = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        else:
            place = {
                "episode_index": number,
                "episode_chunk": number // (info.get("chunks_size") or _layouts.CHUNK_FILES),
            }
        return _layouts.filled(info[template], video_key=key, **place)

    videos = {
        key: (
            path("video_path", f"videos/{key}", key),
            float(row[f"videos/{key}/from_timestamp"]) if is_v3(info) else 0.0,
        )
        for key in cameras(info)
    }
    return Listed(
        number, length, path("data_path", "data"), int(row["dataset_from_index"]) if is_v3(info) else 0, videos
    )


def read_splits(info: Mapping[str, Any]) -> dict[str, range]:
    """Only those that are ranges of episodes."""
    matches = {
        name: re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", str(text)) for name, text in (info.get("splits") or {}).items()
    }
    return {name: range(int(match[1]), int(match[2])) for name, match in matches.items() if match}
