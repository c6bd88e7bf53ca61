"""The DRAM model: an address map, a controller per channel, and a replay of traces on it."""
