"""The text form of the graph and tile levels, in MLIR's syntax."""
