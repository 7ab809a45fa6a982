"""Trains a classifier with any method and precision policy, and reports each epoch."""

from abnkit.lab.training.study import TrainingReport, run

__all__ = ["TrainingReport", "run"]
