"""The value check. `value_check.py` is its entry point, and `verdicts.py` what it gives."""
