"""The last stage: the manifest, and the swap of the old dataset for the new."""
