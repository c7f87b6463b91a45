"""Holds a buffer that we wrote against its manifest, and tells another program's edit from damage.

A program writes whole files, which seldom have the old size. Damage keeps a file's size, or leaves it cut short. So a
file of the old size and other content may be either, and is not read.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from beam_envlog._formats.zarr import _codecs
from beam_envlog._formats.zarr._store import ARRAY_FILES, CHANGED, IF_MEANT, Group, short_digest
from beam_envlog.errors import _MalformedError


class Changes(NamedTuple):
    digests: Mapping[str, Mapping[str, int]]  # For each array, those of the chunks that no program has written anew.
    edited: frozenset[str]  # These arrays were changed or added.


def files_in(manifest: Mapping[str, Any], folder: str) -> dict[str, Mapping[str, Any]]:
    """The manifest's entries for the arrays of the group in this folder, by their paths in the group."""
    prefix = f"{folder}/".lstrip("/")
    tops = (f"{prefix}data/", f"{prefix}meta/")
    own = (file for file in manifest["files"] if file["path"].startswith(tops) and not file.get("carried"))
    return {file["path"].removeprefix(prefix): file for file in own if not file["path"].endswith("/.zgroup")}


def find(group: Group, written: Mapping[str, Mapping[str, Any]], sizes: Mapping[str, int]) -> Changes:
    """`sizes` are those of the files that are there. Chunks are checked when they are read."""
    edited = {
        key.rpartition("/")[0]
        for key in sizes.keys() | written.keys()
        if key.endswith(ARRAY_FILES) and _is_described_anew(group, key, written.get(key), sizes.get(key))
    }
    digests: dict[str, dict[str, int]] = {}
    for key, file in written.items():
        path, _, name = key.rpartition("/")
        is_resized = sizes.get(key, file["size"]) != file["size"]
        if is_resized and (path in edited or _codecs.blosc_size(group.read(key, 0, 16) or b"") == sizes[key]):
            edited.add(path)
        elif name not in ARRAY_FILES:
            digests.setdefault(path, {})[name] = int(file["sha256"][:16], 16)
    return Changes(digests, frozenset(edited))


def _is_described_anew(group: Group, key: str, file: Mapping[str, Any] | None, size: int | None) -> bool:
    if file is None:
        return True
    if size is None:
        raise _MalformedError(f"{key} is missing. Restore it from a copy. {IF_MEANT}.")
    if size == file["size"] and short_digest(group.read(key) or b"") != int(file["sha256"][:16], 16):
        raise _MalformedError(f"{key} {CHANGED}. {IF_MEANT}.")
    return bool(size != file["size"])
