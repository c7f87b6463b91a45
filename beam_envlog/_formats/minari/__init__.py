"""Minari datasets in HDF5. Private."""
