"""A training step as one binary: forward pass, loss, backward pass and update."""
