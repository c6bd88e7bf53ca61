"""From a PyTorch module to a binary: frontend, passes and code generation."""
