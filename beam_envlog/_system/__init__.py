"""Files, limits, meters and the machine."""
