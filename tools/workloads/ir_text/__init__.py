"""IR text as a workload, and the files that hold it."""
