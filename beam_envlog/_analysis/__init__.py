"""Inspecting, statistics and verifying."""
