"""The first stage: episodes are written where they are read."""
