"""Finding the best layout of a model on a number of chips."""
