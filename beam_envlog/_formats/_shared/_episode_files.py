"""For formats that give each episode, or a few, a file of their own. The files of one folder are one source."""

import itertools
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from beam_envlog._formats._reader import Found, Planning, Reader, Source, Verdict, verdict_on
from beam_envlog._system import _files
from beam_envlog._system._stamps import Stamp


def natural_key(name: str) -> list[str | int]:
    """Under this key, episode_2 comes before episode_10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def by_folder(found: Sequence[Found]) -> dict[str, list[Found]]:
    ordered = sorted(found, key=lambda one: (_files.parent(one.location), natural_key(_files.basename(one.location))))
    return {folder: list(own) for folder, own in itertools.groupby(ordered, lambda one: _files.parent(one.location))}


def segment_fields(stamp: Stamp, num_steps: int) -> dict[str, Any]:
    """Those that every segment has which is one episode in a file of its own."""
    place = {"location": stamp.location, "source": _files.parent(stamp.location), "stamps": (stamp,)}
    return place | {"num_episodes": 1, "num_steps": num_steps, "stored_bytes": stamp.size}


def threads_for(folder: str) -> int:
    return 16 if _files.store_of(folder).requests_are_slow else 1


def episode_id(location: str) -> str:
    return f"{_files.basename(_files.parent(location))}/{_files.basename(location).rpartition('.')[0]}"


class FolderReader(Reader):
    """`recognise` finds each file, so that files can be named one by one too."""

    def plan_folder(self, folder: str, files: Sequence[Found], planning: Planning) -> list[Source]:
        raise NotImplementedError

    def plan_all(self, found: Sequence[Found], planning: Planning) -> list[Source]:
        return [source for item in by_folder(found).items() for source in self.plan_folder(*item, planning)]

    def verify(self, found: Sequence[Found]) -> Iterator[Verdict]:
        for folder, files in by_folder(found).items():
            planning = Planning(uuid.uuid4().hex, is_thorough=True)
            yield verdict_on(folder, lambda: self.plan_folder(folder, files, planning), planning)  # noqa: B023
