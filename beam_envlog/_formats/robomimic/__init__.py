"""robomimic: a group for each demonstration in an HDF5 file. Private."""
