"""Compares the ways of saving memory, for `abnkit compare` and for sweeps."""

from abnkit.lab.compare.comparing import compare

__all__ = ["compare"]
