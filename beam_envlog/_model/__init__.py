"""Episodes, the block that holds them, and the types of their columns."""
