"""A number for each episode, and the suspects that those numbers name."""
