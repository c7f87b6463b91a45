"""Reads LeRobot datasets: `_planning` lists their episodes, and `_data_file` decodes them."""
