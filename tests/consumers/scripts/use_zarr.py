"""Opens a replay buffer with Zarr 2, and checks what diffusion_policy's ReplayBuffer requires of one.

use_zarr.py ANSWER FOLDER_OR_ZIP
"""

import pickle
import sys
from pathlib import Path

import zarr

# UMI opens its file as a ZipStore, and makes a group of that.
root = zarr.group(zarr.ZipStore(sys.argv[2], mode="r")) if sys.argv[2].endswith(".zip") else zarr.open(sys.argv[2], "r")
ends = root["meta"]["episode_ends"][:]
assert all(array.shape[0] == ends[-1] for array in root["data"].values())
zarr.copy_store(root.store, copy := zarr.MemoryStore(), source_path="/data", dest_path="/data")
arrays = {name: array[:] for name, array in zarr.group(copy)["data"].items()}
Path(sys.argv[1]).write_bytes(pickle.dumps({"version": zarr.__version__, "ends": ends, "arrays": arrays}))
