"""Provides the ops through which Python reaches the kernels. schemas.py defines them."""

from abnkit.ops.dispatch import Running, forward, kernels_for

__all__ = ["Running", "forward", "kernels_for"]
