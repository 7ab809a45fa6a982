"""Builds the built-in models, and loads the user's own."""

from abnkit.lab.models.building import build_model

__all__ = ["build_model"]
