"""Comparing two saved reports of one kind."""
