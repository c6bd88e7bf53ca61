"""Choosing how each kernel is tiled: its structure, the candidates, their cost, the search."""
