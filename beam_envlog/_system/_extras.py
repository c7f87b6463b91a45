"""Libraries that only some formats need."""

import importlib
from typing import Any

from beam_envlog.errors import UsageError

# Each module has the extra that installs it.
EXTRAS = {"av": "lerobot", "h5py": "hdf5", "distributed": "dask", "huggingface_hub": "hub"}
EXTRAS |= dict.fromkeys(("zarr", "numcodecs", "imagecodecs"), "zarr") | dict.fromkeys(("starlette", "uvicorn"), "view")


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise UsageError(
            f"{purpose} needs {module}. Install it: pip install 'beam-envlog[{EXTRAS[module]}]'."
        ) from None
