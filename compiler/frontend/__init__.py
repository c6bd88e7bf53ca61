"""From a PyTorch module to a graph. The only part of the compiler that imports torch."""
