"""Graph networks: their data, its packing into fixed shapes, the networks and their training."""
