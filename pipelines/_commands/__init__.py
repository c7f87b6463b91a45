"""The commands, and what turns their flags into a pipeline."""
