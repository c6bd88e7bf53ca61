"""The three levels of a program (graph, tile, ISA) and the binary that holds the last."""
