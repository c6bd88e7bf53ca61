"""Several models on one chip: `colocate` in `running.py` takes the `Scenario` of `scenario.py`."""
