"""Finds the files in a source's folder that its reader does not use."""

import re
from collections.abc import Mapping, Sequence

from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._formats._reader import SideFile, Source
from beam_envlog._system import _files
from beam_envlog._system.stores._store import FileInfo

Listing = Mapping[str, Mapping[str, FileInfo]]  # It has the files of each folder, by the folder's location.
_LITTER = re.compile(
    r"(.*/)?((\.git|\.cache|\.beam_envlog|\.ipynb_checkpoints|__pycache__|__MACOSX)/.*"
    r"|\.DS_Store|Thumbs\.db|desktop\.ini|\._[^/]*|\.git(attributes|ignore)?|[^/]*_\$folder\$)",
    re.DOTALL,
)


def with_side_files(
    sources: Sequence[Source], listing: Listing, own_files: Mapping[str, re.Pattern[str]]
) -> list[Source]:
    """`own_files` has the pattern of each format. A folder belongs to the nearest source above it."""
    found: dict[str, list[SideFile]] = {source.location: [] for source in sources}
    others: dict[str, list[tuple[str, FileInfo]]] = {source.location: [] for source in sources}
    by_location = {source.location: source for source in sources}
    used = {stamp.location for source in sources for segment in source.segments for stamp in segment.stamps}
    for folder, files in listing.items():
        owner, way, is_used = folder, "", folder in used
        while owner not in by_location and (above := _files.parent(owner)) in listing and above != owner:
            owner, way, is_used = above, f"{_files.basename(owner)}/{way}", is_used or above in used
        if (source := by_location.get(owner)) and not is_used:
            for name, entry in files.items():
                path, location = way + name, _files.child(folder, name)
                if location in used or _LITTER.fullmatch(path):
                    continue
                if own_files[source.format].fullmatch(path) or path in source.listed_files:
                    others[owner].append((location, entry))
                else:
                    found[owner].append(SideFile(path, location, entry.size))
    return [
        source._replace(
            side_files=tuple(sorted(found[source.location])), other_files=tuple(sorted(others[source.location]))
        )
        for source in sources
    ]


def listed_files(manifest: Mapping[str, list[dict[str, str]]]) -> frozenset[str]:
    """The files of a dataset of ours, without those that it has only carried."""
    return frozenset([MANIFEST, *(file["path"] for file in manifest["files"] if not file.get("carried"))])


def is_litter(path: str) -> bool:
    return bool(_LITTER.fullmatch(path))
