"""Executing a binary: its instructions, on real addresses, with numpy."""
