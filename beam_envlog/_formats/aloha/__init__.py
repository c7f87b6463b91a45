"""ALOHA and ACT: an HDF5 file for each episode. Private."""

from beam_envlog._formats._format import Format
from beam_envlog._system._flags import Flag, choice

ENCODED_COLOURS = Flag(
    "--encoded-colours",
    choice("rgb", "bgr"),
    "The order of colours in ALOHA's JPEGs and PNGs. By default it is bgr in Mobile ALOHA's JPEGs, and else rgb.",
)

FORMAT = Format(
    "aloha",
    ("*episode_*.hdf5", "*episode_*.h5"),
    ".aloha._reading:AlohaReader",
    reading_options=(ENCODED_COLOURS,),
    modules=("h5py",),
)
