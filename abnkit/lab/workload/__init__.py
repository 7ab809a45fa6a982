"""Builds a model, a batch and a loss, and applies the ways of saving memory to the model."""

from abnkit.lab.workload.description import Workload

__all__ = ["Workload"]
