"""Reads what a LeRobot dataset says of itself, in either version."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_envlog._formats._manifest import read_json
from beam_envlog._formats._reader import refuse_pointer
from beam_envlog._formats.lerobot import _layouts
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo, is_access_error
from beam_envlog._video._frames import VIDEO
from beam_envlog.errors import DamageError, Error, UsageError, _MalformedError

_BATCH_ROWS = 2048
_NOTHING: dict[str, Any] = {}  # All claims without videos or entries share it, and none changes it.
_KNOWN_ENTRY = re.compile(r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|stats|meta/episodes)/.*")


class VideoClaim(NamedTuple):
    path: str | None
    start: float | None
    end: float | None


class Claim(NamedTuple):
    """What the list of episodes says of one. None stands for an entry that is absent, null or of another type."""

    table: str  # This is the file that says it.
    number: int | None
    length: int | None
    data: str | None
    from_index: int | None
    to_index: int | None
    videos: dict[str, VideoClaim]
    tasks: frozenset[str] | None
    entries: dict[str, Any]  # These are the entries that are no part of the format.
    own_table: str | None  # This is the file that it claims to stand in.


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
        if (storage := info.get("storage_format") or "lerobot") != "lerobot":
            raise UsageError(
                f"{_files.shown(folder)}: this LeRobot dataset has the storage_format {storage!r}, and only LeRobot's "
                "usual Parquet and MP4 files are read. Name the dataset that it was made from."
            )
        if not all(isinstance(feature["dtype"], str) for feature in info["features"].values()):
            raise _MalformedError("its features are wrong")
    return info


def is_v3(info: Mapping[str, Any]) -> bool:
    return str(info["codebase_version"]).lstrip("v").startswith("3")


def cameras(info: Mapping[str, Any]) -> list[str]:
    return [key for key, feature in info["features"].items() if feature["dtype"] == VIDEO]


@contextlib.contextmanager
def opened_table(location: str) -> Iterator[Any]:
    """A small one on a store is fetched whole, as each of its row groups would take a request."""
    is_slow = _files.store_of(location).requests_are_slow
    content = _files.read_if_small(location, _files.size(location)) if is_slow else b""
    with pa.BufferReader(content) if content else _files.open_for_reading(location) as source:
        yield pq.ParquetFile(source)


def _read_rows(location: str) -> Iterator[dict[str, Any]]:
    if location.partition("?")[0].endswith(".jsonl"):
        lines = _files.read(location).decode("utf-8-sig").split("\n")
        yield from (dict(json.loads(line)) for line in lines if line.strip())
        return
    with opened_table(location) as file:
        wanted = [place for place, path in enumerate(file.reader.column_paths) if not path[0].startswith("stats/")]
        for batch in file.reader.iter_batches(_BATCH_ROWS, range(file.num_row_groups), wanted, False):
            yield from batch.to_pylist()


def read_texts(location: str, subject: str) -> dict[int, str]:
    """A table such as that of the tasks, by number. pandas may have left the column of texts without a name."""
    with about(location):
        texts: dict[int, str] = {}
        for row in _read_rows(location):
            number, text = int(row[f"{subject}_index"]), row[subject if subject in row else "__index_level_0__"]
            if text is None or texts.setdefault(number, str(text)) != str(text):
                raise _MalformedError(f"it has {'no text' if text is None else 'two texts'} for the {subject} {number}")
        return texts


def read_claims(
    folder: str, info: Mapping[str, Any], files: Mapping[str, FileInfo]
) -> tuple[list[Claim], dict[str, str]]:
    """The episodes in the order in which they are listed, and for each file of the list that is damaged, the cause."""
    names = [_layouts.EPISODE_LINES]
    if is_v3(info):
        pattern = re.compile(rf"{_layouts.EPISODE_TABLES}[^/]+/[^./][^/]*\.parquet")
        names = sorted(filter(pattern.fullmatch, files))
        names = names or ([_layouts.numbered(_layouts.EPISODE_TABLE, 0)] if info.get("total_episodes") else [])
    damaged: dict[str, str] = {}
    maker = _ClaimMaker(info)

    def read(name: str) -> list[Claim]:
        try:
            with about(location := _files.join(folder, name)):
                return [maker.claim(name, row) for row in _read_rows(location)]
        except DamageError as error:
            damaged[name] = cause_of(error, location)
            return []

    threads = _files.threads_to_look_at([_files.join(folder, name) for name in names])
    return [claim for claims in _files.in_parallel(read, names, threads) for claim in claims], damaged


def cause_of(error: DamageError, location: str) -> str:
    return str(error).removeprefix(f"{_files.shown(location)}: ").rstrip(".")


def count_in(value: Any) -> int | None:
    """pandas turns a column of counts into floats once one of them is missing."""
    is_count = type(value) in (int, float) and 0 <= value < 2**62 and value == int(value)
    return int(value) if is_count else None


def number_in(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < math.inf else None


@functools.lru_cache(maxsize=64, typed=True)  # The episodes of one file then share one text of its path.
def _v3_path(template: str, key: str, chunk: Any, file: Any) -> str | None:
    place = {"chunk_index": count_in(chunk), "file_index": count_in(file)}
    return None if None in place.values() else _layouts.filled(template, video_key=key, **place)


class _ClaimMaker:
    """What is the same for all episodes is worked out once, as a list can have very many."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        self._info, self._is_v3, self._cameras = info, is_v3(info), cameras(info)
        self._known_tasks: dict[frozenset[str], frozenset[str]] = {}
        self._others = functools.lru_cache(maxsize=16)(lambda keys: [k for k in keys if not _KNOWN_ENTRY.fullmatch(k)])

    def _path(self, row: Mapping[str, Any], template: str, prefix: str, key: str = "") -> str | None:
        if self._is_v3:
            chunk, file = row.get(f"{prefix}/chunk_index"), row.get(f"{prefix}/file_index")
            are_numbers = isinstance(chunk, (int, float)) and isinstance(file, (int, float))
            return _v3_path(template, key, chunk, file) if are_numbers else None
        if (number := count_in(row.get("episode_index"))) is None:
            return None
        chunk = number // (count_in(self._info.get("chunks_size")) or _layouts.CHUNK_FILES)
        return _layouts.filled(template, video_key=key, episode_index=number, episode_chunk=chunk)

    def _video(self, row: Mapping[str, Any], key: str) -> VideoClaim:
        start, end = row.get(f"videos/{key}/from_timestamp"), row.get(f"videos/{key}/to_timestamp")
        path = self._path(row, self._info["video_path"], f"videos/{key}", key)
        return VideoClaim(path, number_in(start), number_in(end))

    def claim(self, table: str, row: Mapping[str, Any]) -> Claim:
        tasks = frozenset(map(str, row["tasks"])) if isinstance(row.get("tasks"), list) else None
        names_table = self._is_v3 and "meta/episodes/file_index" in row
        return Claim(
            table,
            count_in(row.get("episode_index")),
            count_in(row.get("length")),
            self._path(row, self._info["data_path"], "data"),
            count_in(row.get("dataset_from_index")),
            count_in(row.get("dataset_to_index")),
            {key: self._video(row, key) for key in self._cameras} or _NOTHING,
            None if tasks is None else self._known_tasks.setdefault(tasks, tasks),
            {key: row[key] for key in self._others(tuple(row)) if row[key] is not None} or _NOTHING,
            self._path(row, _layouts.EPISODE_TABLE, "meta/episodes") if names_table else table,
        )


def read_splits(info: Mapping[str, Any]) -> dict[str, range]:
    """Only those that are ranges of episodes."""
    stated = info.get("splits")
    matches = {
        name: re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", str(text))
        for name, text in (stated if isinstance(stated, dict) else {}).items()
    }
    return {name: range(int(match[1]), int(match[2])) for name, match in matches.items() if match}
