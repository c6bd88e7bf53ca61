"""Plugins: passes, units and policies that users write."""
