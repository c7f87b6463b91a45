"""The stages of writing a dataset, for every format and without Beam."""
