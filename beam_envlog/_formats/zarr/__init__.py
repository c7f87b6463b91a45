"""The replay buffers of diffusion_policy and UMI, in Zarr. Private."""
