"""Runs a converted model's code, and fuses each norm with what follows it."""
