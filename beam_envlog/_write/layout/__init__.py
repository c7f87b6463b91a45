"""The second and third stages: what goes into each file, and the writing of those files."""
