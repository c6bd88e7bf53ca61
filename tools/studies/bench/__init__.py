"""Running the suites of a `benchmarks.yml`."""
