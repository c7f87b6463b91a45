"""ALOHA and ACT: an HDF5 file for each episode. Private."""
