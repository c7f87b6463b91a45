"""Where each version keeps its files."""

import re
import string
from typing import Any, NamedTuple

from beam_envlog._formats._manifest import is_inside
from beam_envlog.errors import _MalformedError

INFO, STATISTICS, CARD = "meta/info.json", "meta/stats.json", "README.md"
EPISODE_TABLES, MODALITY = "meta/episodes/", "meta/modality.json"
EPISODE_LINES, STATISTICS_LINES = "meta/episodes.jsonl", "meta/episodes_stats.jsonl"
# These keys of info.json are made anew for each dataset, and any other is carried.
OWN_KEYS = frozenset(
    [
        "codebase_version",
        "robot_type",
        "fps",
        "total_episodes",
        "total_frames",
        "total_tasks",
        "total_videos",
        "total_chunks",
        "chunks_size",
        "data_files_size_in_mb",
        "video_files_size_in_mb",
        "splits",
        "data_path",
        "video_path",
        "features",
    ]
)
CHUNK_FILES = 1000
_V3_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_V2_CHUNK, _V2_FILE = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"


class Layout(NamedTuple):
    data: str
    video: str

    def data_path(self, number: int) -> str:
        """As `numbered`, but quicker, since our own templates need no check."""
        return self.data.format(**_numbers(number))

    def video_path(self, number: int, camera: str) -> str:
        path = self.video.format(**_numbers(number), video_key=camera)
        return path if is_inside(camera) else numbered(self.video, number, camera)


LAYOUTS = {
    "3.0": Layout(f"data/{_V3_FILE}.parquet", f"videos/{{video_key}}/{_V3_FILE}.mp4"),
    "2.1": Layout(f"data/{_V2_CHUNK}/{_V2_FILE}.parquet", f"videos/{_V2_CHUNK}/{{video_key}}/{_V2_FILE}.mp4"),
}
EPISODE_TABLE = f"{EPISODE_TABLES}{_V3_FILE}.parquet"


def own_file(serial: int, name: str) -> str:
    """What we keep of each part, where LeRobot does not look."""
    return f"meta/beam_envlog/{serial:05d}-{name}"


def numbered(template: str, number: int, camera: str = "") -> str:
    """The path of a file of ours, by its own number in v3.0, or by its episode's in v2.1."""
    return filled(template, **_numbers(number), video_key=camera)


def _numbers(number: int) -> dict[str, int]:
    chunk, file = divmod(number, CHUNK_FILES)
    return {"chunk_index": chunk, "file_index": file, "episode_chunk": chunk, "episode_index": number}


def filled(template: Any, **values: Any) -> str:
    """A template comes from a file, so it may use only these names, and must stay inside the dataset."""
    try:
        parts = list(string.Formatter().parse(template))
        is_plain = all(
            name is None or (name in values and re.fullmatch(r"(0\d?\d?)?[ds]?", spec or ""))
            for _, name, spec, _ in parts
        )
        path = str(template.format(**values)).removeprefix("./") if is_plain else None
    except (TypeError, ValueError):
        path = None
    if path is None or not is_inside(path):
        raise _MalformedError(f"the path {path or template!r} has unknown names, or leads out of the dataset")
    return path


def is_data_file(path: str) -> bool:
    return bool(re.fullmatch(r"data/(.*/)?[^./][^/]*\.parquet", path))
