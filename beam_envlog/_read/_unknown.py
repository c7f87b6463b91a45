"""Says what a file holds that looks like recorded data, and that no format reads."""

import contextlib
import re
import zipfile

from beam_envlog._formats._shared import _hdf5
from beam_envlog._system import _files, _pages
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import Entry
from beam_envlog.errors import Error

PATTERN = re.compile(r"(?!\._).*\.(hdf5|h5|npz|bag|mcap|db3|pkl|pickle|pt|zarr\.zip)|\.zgroup", re.IGNORECASE)
REMEDY = "To read it, give `reader=` a function from a path to an Episode, as docs/guides/your-own-format.md shows."
_NO_BUFFER = "Zarr data without meta/episode_ends, and so no replay buffer"
_LISTED_NAMES = 8
_INDEX_BYTES = 1 << 20  # A ROS 1 bag lists its topics near its end.


def describe(location: str, entry: Entry) -> str:
    ending, stamp = _files.basename(location).lower().rpartition(".")[2], Stamp.unread(location, entry)
    names: list[str] = []
    if ending in ("hdf5", "h5"):
        kind = "HDF5 in another layout than those of ALOHA, D4RL, ManiSkill, Minari and robomimic"
        with contextlib.suppress(Error), _hdf5.opened(stamp) as root:
            names = _hdf5.names_in(root)
    elif ending in ("npz", "zip", "zgroup"):
        is_numpy = ending == "npz"
        kind = "NumPy data of another kind than Dreamer's, ExORL's and OGBench's" if is_numpy else _NO_BUFFER
        with contextlib.suppress(zipfile.BadZipFile), _pages.open_file(stamp) as file:
            members = zipfile.ZipFile(file).namelist()  # type: ignore[call-overload]
            names = sorted({member.removesuffix(".npy").partition("/")[0] for member in members})
    elif ending in ("bag", "mcap", "db3"):
        kind, names = "a ROS bag, whose messages have no common clock", _topics(location, entry.size)
    else:
        kind = "a pickle, which is never loaded, as it can run code"
    listed = ", ".join(names[:_LISTED_NAMES]) + " and more" * (len(names) > _LISTED_NAMES)
    return f"{_files.shown(location)} is {kind}{f'. It holds {listed}' * bool(names)}."


def _topics(location: str, size: int) -> list[str]:
    if location.lower().endswith(".bag"):
        tail = _files.read(location, max(0, size - _INDEX_BYTES))
        fields = re.finditer(rb"(.{4})topic=", tail, re.DOTALL)
        found = {tail[own.end() : own.start() + 4 + min(int.from_bytes(own[1], "little"), 200)] for own in fields}
    elif _files.kind(described := _files.child(_files.parent(location), "metadata.yaml")):
        found = set(re.findall(rb"^\s+name: (/\S+)", _files.read(described), re.MULTILINE))
    else:
        found = set()
    return sorted(topic.decode() for topic in found if re.fullmatch(rb"[\w/]+", topic))
