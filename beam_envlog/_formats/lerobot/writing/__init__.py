"""Writes LeRobot datasets. `_writer` is the way in."""
