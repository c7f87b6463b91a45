"""ManiSkill: a group for each trajectory in an HDF5 file, with a JSON file beside it. Private."""

from beam_envlog._formats._format import Format

FORMAT = Format("maniskill", ("*.h5", "*.hdf5"), ".maniskill._reading:ManiSkillReader", modules=("h5py",))
