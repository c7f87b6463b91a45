"""ManiSkill: a group for each trajectory in an HDF5 file, with a JSON file beside it. Private."""
