"""A whole job as data: its sources, steps and settings, from flags, from a recipe file or from a manifest."""
