"""From the tile level to a binary."""
