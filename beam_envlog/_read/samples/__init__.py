"""Single rows of any source, with their neighbours, for training."""
