"""Sizes and control flow that follow a launch's arguments or its data.

Every tensor is lowered at its capacity, by the usual lowerings. The loops that run along a dynamic
axis then get bounds, and the elements beyond those are undefined.
"""
