"""Follows every op of a step, to find the one that made a value non-finite."""
