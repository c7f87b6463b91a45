"""Tells a user's own recipe from a file that came with a dataset, by where it lies. What it holds plays no part."""

import glob
from pathlib import Path

from beam_envlog._formats._manifest import MANIFEST, is_manifest
from beam_envlog._system import _files

# A folder with one of these is a dataset or a download. A dataset of one file, as D4RL's is, has no folder of its own.
_SIGNS = (
    "*.riegeli",
    "[0-9]*T[0-9]*/steps.riegeli",
    "features.json",
    "dataset_info.json",
    "meta/info.json",
    "meta/episode_ends",
    "replay_buffer.zarr",
    "main_data.hdf5",
    "data/main_data.hdf5",
    "episode_*.hdf5",
    "episode_*.h5",
    "episode_*.npz",
    "[0-9]*T[0-9]*.npz",
    ".cache/huggingface/download",
)
_IN_HUB_CACHE = "datasets--"


def why_foreign(location: str) -> str | None:
    """A clause that says why the file may be anyone's, or None if it is the user's own."""
    if not _files.store_of(location).opens_by_path:
        return "it is not on this machine"
    for path in dict.fromkeys(map(Path, (location, _files.resolved(location)))):
        if path.name.lower() == MANIFEST:
            return "it is a dataset's manifest"
        if dataset := next(filter(_is_dataset, path.parents), None):
            return f"it lies in the dataset {dataset}"
    return None


def _is_dataset(folder: Path) -> bool:
    if folder.name.startswith(_IN_HUB_CACHE) or any(glob.glob(sign, root_dir=folder) for sign in _SIGNS):
        return True
    try:
        return (folder / MANIFEST).is_file() and is_manifest(str(folder))
    except PermissionError:
        return False
