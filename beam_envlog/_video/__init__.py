"""Video for any format: clips of packets, frames that are decoded on demand, and encoding."""
