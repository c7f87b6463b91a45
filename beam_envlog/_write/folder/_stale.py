"""Other tools' files about the data in the output folder. Once that data changes, they are set aside, never deleted."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping

from beam_envlog._formats import _registry
from beam_envlog._formats._manifest import MANIFEST
from beam_envlog._system import _files
from beam_envlog.errors import UsageError

STALE = "stale"
_MOST_NAMES = 5
_OF_KNOWN_TOOLS = re.compile(
    r"dataset_statistics[^/]*\.json"  # Octo and OpenVLA
    r"|meta/relative_stats[^/]*\.json"  # GR00T
    r"|scores/[^/]+\.parquet"  # LeRobot
    r"|((?![^/]*checkpoint)[^/]+/)*norm_stats\.json"  # openpi, but not where it belongs to a trained model
    r"|([0-9a-f]{32}|(.+/)?[^/]+\.(hdf5|h5))\.zarr\.zip(\.lock)?"  # diffusion_policy
)
# These are taken to be about the data only if they lie beside a dataset that is being changed.
_MADE_FROM_VALUES = re.compile(
    r"(meta/|data/)?([^/]*[_.-])?(stats|statistics|normalizer|cache|scores|progress)([_.-][^/]*)?"
    r"\.(jsonl?|pkl|pickle|np[yz]|pt|safetensors|parquet|lock)"
    r"|meta/[^/]+\.pkl|scores/.+|[^/]+\.zarr\.zip(\.lock)?"
    r"|([^/]+\.zarr/)?\.zmetadata|((data|episodes)/([^/]+/)?)?_(common_)?metadata|[^/]+\.tfrecord[^/]*\.(idx|index)",
    re.IGNORECASE,
)
# These say what the fields are, as GR00T's modality.json does, which more episodes of the same kind leave true.
_ABOUT_FIELDS = re.compile(r"meta/[^/.][^/]*\.(jsonl?|parquet|ya?ml)")


def is_set_aside(path: str) -> bool:
    return path.startswith(f"{STALE}/")


def is_made_from_values(path: str) -> bool:
    return not is_set_aside(path) and bool(_OF_KNOWN_TOOLS.fullmatch(path) or _MADE_FROM_VALUES.fullmatch(path))


def is_about_fields(path: str) -> bool:
    return bool(_ABOUT_FIELDS.fullmatch(path))


def among(foreign: Collection[str], has_dataset: bool) -> set[str]:
    """Those of other people's files that any change of the data makes untrue. A dataset further in keeps its own."""
    inner = tuple(path.removesuffix(MANIFEST) for path in foreign if path.endswith(f"/{MANIFEST}"))
    found = filter(is_made_from_values, foreign)
    return {path for path in found if not path.startswith(inner) and (has_dataset or _OF_KNOWN_TOOLS.fullmatch(path))}


def places(output: str, paths: Iterable[str], present: Collection[str], staying: Collection[str]) -> dict[str, str]:
    """Where each goes. If an earlier run has taken one of these places, all go into a numbered folder."""
    names = {path: _inert(path) for path in sorted({_outermost_link(output, path, staying) for path in paths})}
    if names and STALE in present:
        raise UsageError(f"{_files.shown(_files.join(output, STALE))}: this file is in the way. Move it elsewhere.")
    files = set(filter(is_set_aside, present))
    taken = files.union(*map(_folders_of, files))

    def is_free(path: str) -> bool:
        return path not in taken and files.isdisjoint(_folders_of(path)) and not _is_link(output, path)

    folders = itertools.chain([STALE], (f"{STALE}/{number}" for number in itertools.count(2)))
    folder = next(own for own in folders if all(is_free(f"{own}/{name}") for name in names.values()))
    return {path: f"{folder}/{name}" for path, name in names.items()}


def remarks(asides: Mapping[str, str]) -> list[str]:
    more = f" and {len(asides) - _MOST_NAMES:,} more" * (len(asides) > _MOST_NAMES)
    listed = ", ".join(itertools.islice(asides.values(), _MOST_NAMES)) + more
    return [f"Set aside what other tools had made of the earlier data: {listed}."] if asides else []


def _folders_of(path: str) -> list[str]:
    return [path[:end] for end, sign in enumerate(path) if sign == "/"]


def _is_link(output: str, path: str) -> bool:
    location = _files.join(output, path)
    return _files.resolved(location) != _files.join(_files.resolved(_files.parent(location)), path.rpartition("/")[2])


def _outermost_link(output: str, path: str, staying: Collection[str]) -> str:
    """What lies behind a linked folder is left where it is, and the link moves."""
    links = (folder for folder in _folders_of(path) if _is_link(output, folder))
    return next((link for link in links if not any(own.startswith(f"{link}/") for own in staying)), path)


def _inert(path: str) -> str:
    """With a name that no reader takes for a source."""
    patterns = (format_.marker_pattern for format_ in _registry.FORMATS)
    return f"{path}.{STALE}" if any(own.match(path.rpartition("/")[2]) for own in patterns) else path
