"""D4RL: one flat table of transitions in an HDF5 file. Private."""
