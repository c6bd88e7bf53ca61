"""The command line, the Python calls, reports and the built-in models."""
