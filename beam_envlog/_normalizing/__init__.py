"""Makes actions relative, scales values, and undoes both. A robot runs this, so it needs NumPy alone."""
