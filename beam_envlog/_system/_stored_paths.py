"""How an output names other places: relative to itself, and without the name of anyone's home folder.

For the output /home/jdoe/lab/out, the source /home/jdoe/lab/arm is `../arm`. For /mnt/out it is
`../../~4ea1/~d30a/lab/arm`. Each of those masks is four digits of a hash of a folder's name, which is enough to find
that folder among its neighbours, and too little to tell the name. A path from a store to a disk starts with `.../`.
"""

import contextlib
import functools
import getpass
import glob
import hashlib
import itertools
import operator
import os
import re
from collections.abc import Sequence

from beam_envlog._system import _files

_ROOT = "..."
_STARTS = ("./", "../", f"{_ROOT}/")
_HOMES = ("home", "homes", "Users", "users")
_MASK = re.compile(r"~[0-9a-f]{4}")
_OUTPUT = "<output>"  # In a text, this marks where a stored path starts.
_NAME = r"""[^\s'",:;/\\]"""
_IN_TEXT = re.compile(rf"{_OUTPUT}((?:/{_NAME}+)*)")
_PATH_START = re.compile(r"(?<![\w./~>*?\])-])(?:/(?=[^/\s])|[A-Za-z]:\\|[a-z0-9]+://)")
_PATH_REST = re.compile(rf"(?:[/\\]{_NAME}+)*")
_NAME_END = re.compile(r"[^\w-]|\Z")
_LONGEST_PATH = 1024


def stored(location: str, output: str) -> str:
    """The form in which the output keeps a location. That form, and a place on another store, stay as they are."""
    if not _is_local(location):
        names, own = (_files.shown(place).split("/") for place in (location, output))
        if names[:3] != own[:3] or ".." in names:
            return _files.shown(location)
        shared = _shared(names, own)
        return _joined([".."] * (len(own) - shared) or ["."], names[shared:])
    if not os.path.isabs(location):
        return location
    names, own = _names(location), _names(output) if _is_local(output) else []
    shared = _shared(names, own)
    way_up = ([".."] * (len(own) - shared) or ["."]) if shared else [_ROOT]
    return _joined(way_up, _masked(names, shared or int(not names[0])))


def restored(path: str, output: str) -> str:
    """The reverse of `stored`, for the output where it is now. It gives a location as `_files.shown` does."""
    if not path.startswith(_STARTS):
        return path
    if path.startswith(_ROOT):
        return _followed(os.sep, path.split("/")[1:])
    if not _is_local(output):
        return _on_store(path, output)
    place = _followed(output, path.split("/"))
    if (real := os.path.realpath(output)) != output and not os.path.lexists(place):  # It is opened through a link.
        return other if os.path.lexists(other := _followed(real, path.split("/"))) else place
    return place


def known_end(path: str) -> str:
    """The end of a stored path, with which its location ends too. Any other path stays as it is."""
    return re.sub(rf"^(\.{{1,3}}/)+(.*{_MASK.pattern}/)?", "", path) if path.startswith(".") else path


class TextStorer:
    """Brings the paths in messages to their stored form. `known` locations are found even if they hold spaces."""

    def __init__(self, output: str, known: Sequence[str]) -> None:
        self._output, self._known = output, set[str]()
        for place in (*known, _files.shown(output), os.path.expanduser("~")):
            while place not in self._known and _files.parent(above := _files.parent(place)) != above:
                self._known.add(place)
                place = above
        self._known.update(filter(_files.basename, known))

    def __call__(self, text: str) -> str:
        pieces, done = [], 0
        for match in _PATH_START.finditer(text):
            start = match.start()
            path = self._path_at(text[start : start + _LONGEST_PATH]) if start >= done else ""
            if path and (own := stored(path, self._output)).startswith(_STARTS):
                pieces += [text[done:start], f"{_OUTPUT}/{own.removeprefix('./')}".rstrip("/")]
                done = start + len(path)
        return "".join([*pieces, text[done:]])

    def _path_at(self, text: str) -> str:
        """A topic, or a group in an HDF5 file, looks like a path too, but leads to no folder."""
        line = text.partition("\n")[0]
        end = max((own.start() for own in _NAME_END.finditer(line) if line[: own.start()] in self._known), default=0)
        rest = _PATH_REST.match(line, end)
        path = line[: rest.end()] if rest else ""
        return path if end or (path.count("/") > 1 and os.path.lexists("/".join(path.split("/")[:3]))) else ""


def restored_text(text: str, output: str) -> str:
    """The reverse of `TextStorer`."""

    def place(match: re.Match[str]) -> str:
        return restored(match[1][1:] if match[1].startswith(f"/{_ROOT}/") else f"./{match[1][1:]}", output)

    return _IN_TEXT.sub(place, text) if _OUTPUT in text else text


def _is_local(location: str) -> bool:
    return _files.store_of(location).opens_by_path


def _names(path: str) -> list[str]:
    return path.rstrip(os.sep).split(os.sep)


def _shared(names: Sequence[str], others: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, names, others)))


def _joined(way_up: Sequence[str], way_down: Sequence[str]) -> str:
    return f"{'/'.join(way_up)}/{'/'.join(way_down)}"


def _own_names() -> set[str]:
    names = {os.path.basename(os.path.expanduser("~"))}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return names


def _mask(name: str) -> str:
    return "~" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:4]


def _masked(names: Sequence[str], start: int) -> list[str]:
    """The names from `start` on. That of the topmost folder is masked too, or the way would spell the whole path."""
    own = _own_names()

    def is_private(depth: int) -> bool:
        if glob.has_magic(name := names[depth]) or _MASK.fullmatch(name) or not depth:
            return False
        if depth == len(names) - 1:  # People know a source by this name.
            return (depth == 2 and names[1] in _HOMES) or names == _names(os.path.expanduser("~"))
        return depth == 1 or name in own or names[depth - 1] in _HOMES

    return [_mask(names[depth]) if is_private(depth) else names[depth] for depth in range(start, len(names))]


def _followed(folder: str, names: Sequence[str]) -> str:
    """A mask that fits no folder here stays in the path."""
    for depth, name in enumerate(names):
        if _MASK.fullmatch(name):
            places = [_followed(os.path.join(folder, own), names[depth + 1 :]) for own in _fitting(folder, name)]
            if places:
                return next(filter(os.path.lexists, places), places[0])
        folder = (
            os.path.dirname(folder) if name == ".." else folder if name in ("", ".") else os.path.join(folder, name)
        )
    return folder


def _fitting(folder: str, mask: str) -> list[str]:
    """A folder of homes may show only those that are mounted, so the user's own is tried by its name."""
    try:
        listed = _names_by_mask(folder, os.stat(folder).st_mtime_ns).get(mask, [])
    except (OSError, ValueError):
        listed = []
    return list(dict.fromkeys([*(name for name in sorted(_own_names()) if _mask(name) == mask), *listed]))


@functools.lru_cache(maxsize=64)
def _names_by_mask(folder: str, _modified: int) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        found.setdefault(_mask(name), []).append(name)
    return found


def _on_store(path: str, output: str) -> str:
    """A path that leads out of the bucket, or any on the Hub, was written elsewhere, and must name no other data."""
    own, names = _files.shown(output).split("/"), [name for name in path.split("/") if name not in ("", ".")]
    ups = _shared(names, [".."] * len(names))
    if len(own) - ups < 3 or not _files.store_of(output).is_writable:
        return "/".join([*own, *names])
    return "/".join([*own[: len(own) - ups], *names[ups:]])
