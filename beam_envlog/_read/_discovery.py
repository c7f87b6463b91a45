"""Finds the logs and datasets that paths and globs stand for."""

import contextlib
import functools
import glob
import itertools
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from beam_envlog._formats import _manifest, _registry, _upgrading
from beam_envlog._formats._format import Format
from beam_envlog._formats._manifest import INTENT, MANIFEST, STAGING, is_manifest
from beam_envlog._formats._reader import Found
from beam_envlog._formats._shared import _hdf5
from beam_envlog._system import _files, _stamps
from beam_envlog._system._files import PathLike
from beam_envlog._system._stamps import Stamp
from beam_envlog._system.stores._store import FileInfo
from beam_envlog.errors import DamageError, Error, UsageError

_NAME_OTHERS = "To go on without it, name the other sources one by one."
Sources = PathLike | Iterable[PathLike]
_LOOKS_LIKE_DATA = re.compile(r"(?!\._).*\.(hdf5|h5|npz|bag|mcap|db3|pkl|pickle|pt|zarr\.zip)|\.zgroup", re.IGNORECASE)
_REMEDY = "To read it, give `reader=` a function from a path to an Episode, as docs/guides/your-own-format.md shows."
_NO_BUFFER = "Zarr data without meta/episode_ends, and so no replay buffer"
_LISTED_NAMES = 8


@dataclass
class Discovery:
    # The keys are resolved locations, so each source is read once.
    found: dict[str, tuple[Format, Found]] = field(default_factory=dict)
    broken: dict[str, Error] = field(default_factory=dict)  # These datasets must not be passed over in silence.
    refused: dict[str, UsageError] = field(default_factory=dict)  # A format knows these, and does not read them.
    others: list[str] = field(default_factory=list)  # These are some names of files that are something else.
    unknown: list[tuple[str, FileInfo]] = field(default_factory=list)  # These look like data, and no format reads them.
    roots: list[str] = field(default_factory=list)
    doubts: list[UsageError] = field(default_factory=list)  # What was found may be too little, or repeat itself.
    listing: dict[str, Mapping[str, FileInfo]] = field(default_factory=dict)  # It has the files of each folder.
    real_folders: dict[str, str] = field(default_factory=dict)

    def add(self, other: "Discovery") -> None:
        self.found, self.broken = other.found | self.found, other.broken | self.broken
        self.listing |= other.listing
        self.refused |= other.refused
        for name in ("others", "unknown", "roots", "doubts"):
            getattr(self, name).extend(getattr(other, name))

    def by_format(self) -> dict[Format, list[Found]]:
        grouped: dict[Format, list[Found]] = {}
        for format_, found in self.found.values():
            grouped.setdefault(format_, []).append(found)
        return grouped


def locations_of(sources: Sources) -> list[str]:
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not paths:
        raise UsageError("No source was given. Name a log, a folder with logs, or a glob.")
    return sorted(set(map(_files.locate, paths)))


def discover(sources: Sources) -> Discovery:
    discovery, locations = Discovery(), locations_of(sources)
    for part in _files.in_parallel(_discover_one, locations, _files.threads_to_look_at(locations)):
        discovery.add(part)
    return discovery


def matches(location: str) -> list[str]:
    """The file or folder itself, or those that it is a pattern for."""
    name, location = _files.shown(location), _files.store_of(location).pinned(location)
    is_glob = glob.has_magic(_files.path_of(location))
    if (kind := _files.kind(location)) is None and not is_glob:
        similar = _files.store_of(location).similar(location)
        raise UsageError(f"{name}: no such folder.{f' Did you mean {similar}?' if similar else ''}")
    roots = [location] if kind else _files.store_of(location).glob(location)
    if not roots:
        raise UsageError(f"{name}: no folder matches this pattern.")
    return roots


def _discover_one(location: str) -> Discovery:
    name, roots, discovery = _files.shown(location), matches(location), Discovery()
    if _files.path_of(location).rstrip("/").endswith("/**"):  # A folder is searched at any depth anyway.
        every = set(roots)
        roots = [root for root in roots if (above := _files.parent(root)) == root or above not in every]
    for part in _files.in_parallel(_scan, roots, _files.threads_to_look_at(roots)):
        discovery.add(part)
    if not discovery.found and not discovery.broken:
        if discovery.refused:
            raise next(iter(discovery.refused.values()))
        if discovery.unknown and STAGING not in discovery.others:
            raise UsageError(f"Not a log or dataset: {_describe_unknown(*min(discovery.unknown))} {_REMEDY}")
        if list(map(_files.shown, roots)) == [name] and _files.kind(roots[0]) == "file":
            hint = f" Name its folder, {_files.shown(_files.parent(location))}."
            is_ours = re.search(r"\.(riegeli|json|tfrecord|parquet|mp4)", name)
            cause = "this is a file, and a log or dataset is a folder" if is_ours else "not a log or dataset"
            raise UsageError(f"{name}: {cause}.{hint if is_ours else f' {_REMEDY}'}")
        raise UsageError(f"{name}: {_describe(sorted(discovery.others))}")
    for folder, error in discovery.refused.items():
        discovery.broken.setdefault(folder, UsageError(f"{error} {_NAME_OTHERS}"))
    discovery.doubts += itertools.islice(itertools.chain(_unknown_data(discovery), _repeats(discovery, name)), 1)
    return discovery


def _unknown_data(discovery: Discovery) -> Iterator[UsageError]:
    """Files within a source are its side files, and are named as such."""
    places = {found.location for _, found in discovery.found.values()}
    for location, entry in sorted(discovery.unknown):
        # Trainers leave these beside their data.
        is_model = _files.path_of(location).lower().endswith((".pkl", ".pickle", ".pt"))
        if not is_model and places.isdisjoint(_with_parents(location)):
            yield UsageError(f"{_describe_unknown(location, entry)} {_NAME_OTHERS} {_REMEDY}")


def _with_parents(location: str) -> Iterator[str]:
    yield location
    while location != (location := _files.parent(location)):
        yield location


def _repeats(discovery: Discovery, name: str) -> Iterator[UsageError]:
    """An output may repeat its sources, and may also have episodes that they have lost, so only the user can choose."""
    ours = [(found.location, found.manifest) for _, found in discovery.found.values() if found.manifest]
    if not ours or len(discovery.found) < 2:
        return
    has_logs = any(format_.new_reader().is_log for format_ in discovery.by_format())
    places = {_files.shown(found.location) for _, found in discovery.found.values()}
    for folder, manifest in sorted(ours, key=lambda pair: pair[0]):
        output = _files.shown(folder)
        if made_from := sorted((places - {output}) & _origins(manifest)):
            cause = f"it was made from {made_from[0]}, which is in {name} too"
        elif has_logs:  # Logs may have been moved, or copied, since they were converted.
            cause = f"it may have been made from the logs that are in {name} too"
        else:
            continue
        yield UsageError(f"{output}: {cause}, so episodes would be read twice. Name the sources to read one by one.")


def _origins(manifest: Mapping[str, Any]) -> set[str]:
    """The paths that a dataset of ours was made from. These entries are free to annotate, and so may be anything."""
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        return {*(log["path"] for log in manifest["logs"]), *manifest.get("options", {}).get("sources", ())}
    return set()


def _scan(root: str) -> Discovery:
    discovery = Discovery()
    if _files.kind(root) == "file":
        _recognise(_files.parent(root), {_files.basename(root): _files.entry(root)}, discovery)
        discovery.found = {key: entry for key, entry in discovery.found.items() if entry[1].location == root}
    else:
        _scan_folder(root, discovery)
    discovery.roots = [root] if discovery.found or discovery.broken else []
    return discovery


def _scan_folder(root: str, discovery: Discovery) -> None:
    folders = dict(sorted(_files.walk(root)))
    for path, files in folders.items():
        above, staging, _ = f"/{path}/".partition(f"/{STAGING}/")
        if staging and (INTENT in files or _upgrading.JOURNAL in files) and MANIFEST not in folders.get(above[1:], ()):
            output = _files.join(root, above[1:])
            discovery.broken[output] = UsageError(
                f"{_files.shown(output)}: a conversion has not finished publishing here. Wait for it, or run it again."
            )
    for path, files in folders.items():
        discovery.listing[_files.join(root, path)] = files
        while path:  # A bucket lists no folder that holds only folders.
            path = path.rpartition("/")[0]
            discovery.listing.setdefault(_files.join(root, path), {})
    spoken_for: set[str] = set()  # A manifest lists these files.
    for path, files in folders.items():
        folder = _files.join(root, path)
        if STAGING in path.split("/"):
            discovery.others.append(STAGING)
        elif any(_files.contains(_files.shown(output), _files.shown(folder)) for output in discovery.broken):
            continue
        elif MANIFEST in files and is_manifest(folder):
            try:
                stored = _manifest.read_stored_manifest(folder)
                format_ = _registry.of_manifest(stored, _files.join(folder, MANIFEST))
                manifest = _manifest.opened(stored, folder)
            except Error as error:
                discovery.broken[folder] = error
                continue
            discovery.found.setdefault(_files.resolved(folder), (format_, Found(folder, manifest=manifest)))
            spoken_for.update(f"{path}/{file['path']}".lstrip("/") for file in manifest["files"])
        elif not _recognise(
            folder, {n: e for n, e in files.items() if f"{path}/{n}".lstrip("/") not in spoken_for}, discovery
        ):
            discovery.others += [f"{path}/{name}".lstrip("/") for name in files if len(discovery.others) < 1000]


def _recognise(folder: str, files: Mapping[str, FileInfo], discovery: Discovery) -> bool:
    """Shows a folder to each format that has a marker in it. The first to find a location gets it."""
    known, left = len(discovery.found), dict(files)
    for format_ in _marked(tuple(_registry.FORMATS), frozenset(files)):
        try:
            for found in format_.new_reader().recognise(folder, left):
                discovery.found.setdefault(_files.resolved(found.location, discovery.real_folders), (format_, found))
                if found.location != folder and _files.parent(found.location) == folder:
                    left.pop(_files.basename(found.location), None)
        except DamageError as error:
            discovery.broken[folder] = error
        except UsageError as error:
            discovery.refused.setdefault(folder, error)
    if folder not in discovery.broken:
        discovery.unknown += [
            (_files.child(folder, name), left[name]) for name in filter(_LOOKS_LIKE_DATA.fullmatch, left)
        ]
    return len(discovery.found) > known


@functools.lru_cache(maxsize=1)  # The shards of a log all have the same names.
def _marked(formats: tuple[Format, ...], names: frozenset[str]) -> list[Format]:
    return [format_ for format_ in formats if any(map(format_.marker_pattern.match, names))]


def _describe(names: list[str]) -> str:
    if STAGING in names:
        return "this is the output of a conversion that has not finished. Wait for it, or run it again."
    held = f"{', '.join(names[:3])}{' and more' if len(names) > 3 else ''}" if names else "no files"
    markers = ", ".join(dict.fromkeys(format_.markers[0] for format_ in _registry.FORMATS if format_.markers))
    return f"not a log or dataset: found {held}, but no {markers} or {MANIFEST} at any depth. {_REMEDY}"


def _describe_unknown(location: str, entry: FileInfo) -> str:
    ending, stamp = _files.basename(location).lower().rpartition(".")[2], Stamp.unread(location, entry)
    names: list[str] = []
    if ending in ("hdf5", "h5"):
        kind = "HDF5 in another layout than those of ALOHA, D4RL, ManiSkill, Minari and robomimic"
        with contextlib.suppress(Error), _hdf5.opened(stamp) as root:
            names = _hdf5.names_in(root)
    elif ending in ("npz", "zip", "zgroup"):
        is_numpy = ending == "npz"
        kind = "NumPy data of another kind than Dreamer's, ExORL's and OGBench's" if is_numpy else _NO_BUFFER
        with contextlib.suppress(zipfile.BadZipFile), _stamps.open_file(stamp) as file:
            members = zipfile.ZipFile(file).namelist()  # type: ignore[call-overload]
            names = sorted({member.removesuffix(".npy").partition("/")[0] for member in members})
    elif ending in ("bag", "mcap", "db3"):
        kind = "a ROS bag that is empty"
    else:
        kind = "a pickle, which is never loaded, as it can run code"
    listed = ", ".join(names[:_LISTED_NAMES]) + " and more" * (len(names) > _LISTED_NAMES)
    return f"{_files.shown(location)} is {kind}{f'. It holds {listed}' * bool(names)}."
