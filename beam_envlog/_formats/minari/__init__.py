"""Minari datasets in HDF5. Private."""

from beam_envlog._formats._format import Format

FORMAT = Format(
    "minari",
    ("metadata.json", "main_data.hdf5"),
    ".minari._planning:MinariReader",
    ".minari._writing:MinariWriter",
    modules=("h5py",),
)
