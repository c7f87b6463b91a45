"""Parquet datasets: a table of steps and a table of episodes. Private."""
