"""A model, a batch and a loss, and the methods that can be applied to it."""

from abnkit.lab.workload.description import Workload

__all__ = ["Workload"]
