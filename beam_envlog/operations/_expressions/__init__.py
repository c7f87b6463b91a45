"""Expressions: Python's syntax over the values of a block of episodes."""
