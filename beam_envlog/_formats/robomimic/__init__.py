"""robomimic: a group for each demonstration in an HDF5 file. Private."""

from beam_envlog._formats._format import Format

FORMAT = Format("robomimic", ("*.hdf5", "*.h5"), ".robomimic._reading:RobomimicReader", modules=("h5py",))
