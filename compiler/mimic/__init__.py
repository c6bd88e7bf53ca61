"""A client of the compiler that makes XLA's choices, for predicting what a real TPU takes."""
