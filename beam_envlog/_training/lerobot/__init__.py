"""Serves episodes to LeRobot's trainer as if they had been converted. Only `_hook.py` imports LeRobot."""
