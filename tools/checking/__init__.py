"""The value check: whether a program's outputs match PyTorch, and where they go wrong."""
