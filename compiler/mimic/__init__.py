"""A client of the compiler that makes another's choices, to predict what a real chip takes."""
