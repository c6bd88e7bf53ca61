"""Design sweeps: many chips and options for one or more models."""
