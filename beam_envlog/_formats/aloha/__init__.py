"""ALOHA and ACT: an HDF5 file for each episode. Private."""

from beam_envlog._formats._format import Format

FORMAT = Format("aloha", ("episode_*.hdf5", "episode_*.h5"), ".aloha._reading:AlohaReader", modules=("h5py",))
