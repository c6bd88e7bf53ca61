"""Comparisons of the simulator with reference measurements."""
