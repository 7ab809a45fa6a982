"""The only door to the kernels. schemas.py defines the ops."""

from abnkit.ops.dispatch import Running, forward, kernels_for

__all__ = ["Running", "forward", "kernels_for"]
