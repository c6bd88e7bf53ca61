"""The timing engine: `simulate` in `engine.py` runs jobs and gives the `Timing` of `results.py`."""
