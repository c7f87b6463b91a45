"""NumPy's archives, as Dreamer, ExORL and OGBench write them. Private."""

from beam_envlog._formats._format import Format

FORMAT = Format("npz", ("*.npz",), ".npz._planning:NpzReader")
