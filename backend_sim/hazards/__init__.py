"""Finds what executing in program order would hide: races, overlaps and stray accesses."""
