"""Lowering to the tile level, and the passes over it."""
