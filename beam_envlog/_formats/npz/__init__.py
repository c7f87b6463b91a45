"""NumPy's archives, as Dreamer, ExORL and OGBench write them. Private."""
