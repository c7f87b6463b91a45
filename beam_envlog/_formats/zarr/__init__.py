"""The replay buffers of diffusion_policy and UMI, in Zarr. Private."""

from beam_envlog._formats._format import Format

FORMAT = Format(
    "zarr",
    (".zarray", "zarr.json", "*.zip"),
    ".zarr._planning:ZarrReader",
    ".zarr._writing:ZarrWriter",
    modules=("zarr", "imagecodecs"),
)
