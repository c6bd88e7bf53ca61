"""Recording the course of a simulation, as a trace for Perfetto or a report's timeline."""
