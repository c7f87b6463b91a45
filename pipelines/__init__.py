"""The `beam-envlog` command, and the pipelines behind it."""
