"""Feeds a trainer: `_samples` by random access, and `_sequences` through a shuffle buffer."""
