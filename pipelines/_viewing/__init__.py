"""The server of `view`, and the workers that look for its suspects."""
