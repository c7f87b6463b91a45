"""Finds what a dataset lacks, from what its manifest remembers of its sources."""
