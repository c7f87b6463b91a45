"""Lists the files of an RLDS dataset, and the episodes in each."""

import re
from collections.abc import Mapping
from typing import Any

from beam_envlog._formats._format import Types
from beam_envlog._formats._manifest import is_inside, read_json
from beam_envlog._formats.rlds import _features, _mapping, _tfrecord
from beam_envlog._formats.rlds._reading import RecordFile
from beam_envlog._formats.rlds._schemes import ForeignScheme, OwnScheme
from beam_envlog._system import _files
from beam_envlog.errors import DamageError, UsageError, _MalformedError

FEATURES, DATASET_INFO, METADATA = "features.json", "dataset_info.json", "metadata.json"
FILE_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def read_dataset_metadata(folder: str) -> Any:
    location = _files.join(folder, METADATA)
    return read_json(location) if _files.kind(location) else None


def plan_rlds(folder: str, manifest: Mapping[str, Any] | None, plan_id: str) -> list[RecordFile]:
    location = _files.join(folder, FEATURES)
    try:
        features = _features.from_json(read_json(location))
    except _MalformedError as error:
        raise UsageError(f"{_files.shown(location)}: {error}.") from None
    sizes = {path: entry.size for path, entry in _files.list_files(folder).items()}
    scheme: OwnScheme | ForeignScheme = ForeignScheme(tuple(features))
    if manifest:
        types = Types.from_manifest(manifest)
        scheme = OwnScheme(types, _mapping.from_json(manifest["features"], types, features))
        listed = [file for file in manifest["files"] if "table" in file]
    else:
        listed = _listed_files(folder, sizes)
    return [
        RecordFile(
            _files.join(folder, file["path"]),
            sizes[file["path"]],
            _files.shown(folder),
            file["split"],
            scheme,
            plan_id,
            int(file["episodes"]),
            file.get("steps"),
            file.get("decoded_bytes", sizes[file["path"]]),
        )
        for file in listed
    ]


def _listed_files(folder: str, sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """The files of someone else's dataset, with the counts from dataset_info.json where it has them."""
    location = _files.join(folder, DATASET_INFO)
    info = read_json(location) if DATASET_INFO in sizes else {}
    files: list[dict[str, Any]] = []
    try:
        if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise UsageError(f"{_files.shown(folder)}: its files are {file_format}, and only TFRecord can be read.")
        for split in info.get("splits", []):
            lengths = split.get("shardLengths", [])
            for number, length in enumerate(lengths):
                path = (split.get("filepathTemplate") or FILE_TEMPLATE).format_map(
                    {
                        "DATASET": info["name"],
                        "SPLIT": split["name"],
                        "FILEFORMAT": "tfrecord",
                        "SHARD_INDEX": f"{number:05d}",
                        "NUM_SHARDS": f"{len(lengths):05d}",
                        "SHARD_X_OF_Y": f"{number:05d}-of-{len(lengths):05d}",
                    }
                )
                if not is_inside(path) or path not in sizes:
                    raise DamageError(f"{_files.shown(folder)}: {path} is listed but missing. Finish the download.")
                if not 0 <= int(length) <= sizes[path]:
                    raise DamageError(
                        f"{_files.shown(folder)}: {path} is too small for its {length} episodes. Restore it."
                    )
                files.append({"path": path, "split": split["name"], "episodes": int(length)})
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise DamageError(f"{_files.shown(location)}: an entry is missing or wrong ({error}). Restore it.") from None
    listed_splits = {file["split"] for file in files}
    for path in sorted(sizes.keys() - {file["path"] for file in files}):
        match = re.fullmatch(r"(?P<name>\w+)-(?P<split>[\w-]+)\.tfrecord-\d+(?P<total>-of-\d+)?", path)
        if not match or match["name"] != info.get("name", match["name"]):
            continue
        # EnvLogger's TFDS backend names files without a total, and lists one only when it closes it.
        if match["split"] not in listed_splits or not match["total"]:
            count = _count(_files.join(folder, path), sizes[path])
            files.append({"path": path, "split": match["split"], "episodes": count})
    return sorted(files, key=lambda file: file["split"])


def _count(location: str, size: int) -> int:
    window, position, count = _files.Window(location, size), 0, 0
    while position < size:
        count += 1
        try:
            position = _tfrecord.record_end(window, position)
        except _MalformedError:  # counted, so that reading reports it
            break
    return count
