"""From the graph of one chip to the graph that each chip of a mesh runs."""
