"""The habits of XLA, as compiler options, for predicting what a real TPU takes."""
