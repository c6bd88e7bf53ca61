"""Showing and transforming IR, for `npucc ir` and `npucc opt`."""
