"""What a job reads, the one loop that applies its operations, and the counts of what became of each episode."""
