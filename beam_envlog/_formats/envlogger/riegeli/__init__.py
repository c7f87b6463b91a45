"""Riegeli, the record container that EnvLogger writes. Private."""
