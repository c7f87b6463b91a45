"""Finding sources, planning their reading, and episodes as a sequence."""
