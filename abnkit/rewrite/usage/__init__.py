"""Reads a model's code to learn how it can use its layers, for `fold` and `revert`."""

from abnkit.rewrite.usage.analysis import Usage

__all__ = ["Usage"]
