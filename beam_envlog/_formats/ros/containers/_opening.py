"""Finds the parts of a recording, and joins them."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import yaml

from beam_envlog._formats.ros.containers import _mcap, _ros1, _sqlite
from beam_envlog._formats.ros.containers._blocks import BlockPart, Container
from beam_envlog._formats.ros.containers._bytes import File
from beam_envlog._formats.ros.containers._recording import Recording, by_name
from beam_envlog._system import _files, _limits
from beam_envlog.errors import DamageError, UsageError

_LISTING = "metadata.yaml"
_PART = re.compile(r".*\.(mcap|db3)(\.zstd)?")
_CONTAINERS: dict[str, tuple[bytes, Callable[[File], Container]]] = {
    ".mcap": (_mcap.MAGIC, _mcap.Mcap),
    ".db3": (_sqlite.MAGIC, _sqlite.Sqlite),
    ".bag": (_ros1.MAGIC, _ros1.Bag),
}


class _Listing(NamedTuple):
    """What metadata.yaml says."""

    names: list[str]
    counts: list[tuple[str, int]]
    custom: dict[str, str]


def open_recording(location: str) -> Recording:
    """Opens an MCAP file, a ROS 1 bag, a rosbag2 folder, or one part of such a folder."""
    if _files.kind(location) != "folder":
        return _joined(location, [_part(location)], None, is_unfinished=False)
    present = next((files for folder, files in _files.walk(location) if not folder), {})
    listing = _listing(_files.child(location, _LISTING)) if _LISTING in present and present[_LISTING].size else None
    if listing:
        names = [name if name in present or f"{name}.zstd" not in present else f"{name}.zstd" for name in listing.names]
        if missing := [name for name in names if name not in present]:
            raise DamageError(f"{_files.shown(location)}: the part {missing[0]} is missing. Copy the folder again.")
    else:
        # A recorder writes metadata.yaml last, and removes a part once it has compressed it.
        names = [name for name in present if _PART.fullmatch(name) and not _is_second_copy(name, present)]
        names.sort(key=lambda name: [word.zfill(20) for word in re.split(r"(\d+)", name)])
    if not names:
        raise UsageError(f"{_files.shown(location)}: the folder has no .mcap or .db3 file. Name a rosbag2 folder.")
    parts = [_part(_files.child(location, name)) for name in names]
    _check_sequence(location, parts, is_listed=bool(listing))
    recording = _joined(location, parts, listing, is_unfinished=not listing)
    if listing and not parts[-1].is_cut_off:
        _check_counts(recording, listing)
    return recording


def _is_second_copy(name: str, present: Collection[str]) -> bool:
    return name.endswith(".zstd") and name.removesuffix(".zstd") in present


def _part(location: str) -> BlockPart:
    file = File.at(location)
    head, name = _files.read(location, 0, min(file.size, 16)), _files.basename(location).removesuffix(".zstd")
    for magic, container in _CONTAINERS.values():
        if head.startswith(magic):
            return BlockPart.open(file, container)
    for suffix, (magic, container) in _CONTAINERS.items():
        if name.endswith(suffix) and (file.is_packed or magic.startswith(head)):
            return BlockPart.open(file, container)
    raise DamageError(
        f"{_files.shown(location)}: it does not start as an MCAP file, a ROS 1 bag or an SQLite file does. "
        "Copy the file again, or leave it out."
    )


def _listing(location: str) -> _Listing:
    try:
        content = _files.read(location, 0, min(_files.size(location), _limits.MAX_METADATA_GROWTH))
        # This loader leaves every value a text, as custom_data means it.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        stated = yaml.load(content, loader)["rosbag2_bagfile_information"]
        topics, custom = stated["topics_with_message_count"] or [], stated.get("custom_data")
        return _Listing(
            # Early releases put the folder's name before each part's.
            list(dict.fromkeys(re.split(r"[/\\]", path)[-1] for path in stated["relative_file_paths"])),
            [(own["topic_metadata"]["name"].strip(), int(own["message_count"])) for own in topics],
            {key: text for key, text in custom.items() if isinstance(text, str)} if isinstance(custom, dict) else {},
        )
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError, RecursionError):
        raise DamageError(
            f"{_files.shown(location)}: it is not what rosbag2 writes. Remove it, or run ros2 bag reindex."
        ) from None


def _check_sequence(location: str, parts: list[BlockPart], is_listed: bool) -> None:
    """A recording may lack its end, but nothing before that."""
    for part in parts[:-1]:
        if part.is_cut_off and not part.is_indexed:
            raise DamageError(
                f"{_files.shown(part.file.location)}: this part is cut off, and others follow it. Copy it again."
            )
    if is_listed or len(parts) == 1:
        return
    found = [re.fullmatch(r"(.*)_(\d+)\.[\w.]+", _files.basename(part.file.location)) for part in parts]
    if len({match and match[1] for match in found}) > 1 or not all(found):
        raise UsageError(f"{_files.shown(location)}: its files are not parts of one recording. Name each of them.")
    numbers = [int(match[2]) for match in found if match]
    if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise DamageError(f"{_files.shown(location)}: a part is missing between the others. Copy the folder again.")


def _check_counts(recording: Recording, listing: _Listing) -> None:
    stated = Counter[str]()
    for name, count in listing.counts:
        stated[name] += count
    for name, count in stated.items():
        if (found := recording.topics[name].count if name in recording.topics else 0) < count:
            raise DamageError(
                f"{_files.shown(recording.location)}: {_LISTING} counts {count:,} messages of {name}, and the parts "
                f"hold {found:,}. Copy the folder again, or run ros2 bag reindex to accept the loss."
            )


def _joined(location: str, parts: list[BlockPart], listing: _Listing | None, is_unfinished: bool) -> Recording:
    metadata = {"custom_data": listing.custom} if listing and listing.custom else {}
    files = [_files.child(location, _LISTING)] if listing else []
    for part in parts:
        files.append(part.file.location)
        if part.container is _sqlite.Sqlite and part.is_cut_off:
            files += _sqlite.journals(part.file.location)
        for name, record in part.metadata.items():
            metadata.setdefault(name, {}).update(record)
    filled = [part for part in parts if any(topic.count for topic in part.topics.values())]
    return Recording(
        location=location,
        files=tuple(files),
        size=sum(part.file.size for part in parts),
        topics=by_name(topic for part in parts for topic in part.topics.values()),
        metadata=metadata,
        start=min((part.start for part in filled), default=0),
        end=max((part.end for part in filled), default=0),
        is_cut_off=is_unfinished or any(part.is_cut_off for part in parts),
        is_indexed=all(part.is_indexed for part in parts),
        parts=tuple(parts),
    )
