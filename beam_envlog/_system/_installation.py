"""What is installed: which build of this package, and which of the libraries that only some formats need."""

import functools
import hashlib
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from beam_envlog._version import __version__
from beam_envlog.errors import UsageError

# Each module has the extra that installs it.
EXTRAS = {"av": "lerobot", "h5py": "hdf5", "distributed": "dask", "huggingface_hub": "hub"}
_CODE = (".py", ".pyx", ".pxd")
_WRITING_FOLDERS = (
    "_formats",
    "_lists",
    "_model",
    "_normalizing",
    "_passes",
    "_read",
    "_video",
    "_write",
    "operations",
)

EXTRAS |= dict.fromkeys(("zarr", "numcodecs", "imagecodecs"), "zarr") | dict.fromkeys(("starlette", "uvicorn"), "view")
EXTRAS |= dict.fromkeys(("mcap", "rosbags"), "ros")


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise UsageError(
            f"{purpose} needs {module}. Install it: pip install 'beam-envlog[{EXTRAS[module]}]'."
        ) from None


@functools.cache
def code_digest() -> str:
    """Of the code that decides what a job writes."""
    package, digest, paths = Path(__file__).parents[1], hashlib.sha256(), []
    for name in _WRITING_FOLDERS:  # With pathlib, this would be a quarter of a small job.
        for folder, folders, files in os.walk(package / name):
            folders[:] = set(folders) - {"__pycache__"}
            paths += [os.path.join(folder, file) for file in files if file.endswith(_CODE)]
    for path in sorted(paths, key=lambda path: path.split(os.sep)):
        with open(path, "rb", buffering=0) as code:
            digest.update(code.read())
    return digest.hexdigest()


def description() -> str:
    """It must be the same wherever parts of one job run."""
    return (
        f"beam_envlog {__version__} (build {code_digest()[:8]}) on Python {sys.version_info[0]}.{sys.version_info[1]}"
    )
