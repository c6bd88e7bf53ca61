"""The central types, and the one way to compile a workload and to simulate a launch."""
