"""Data-parallel training over many chips."""
