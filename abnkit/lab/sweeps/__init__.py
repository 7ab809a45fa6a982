"""Runs a study for each cell of a grid, which is one combination of its parameters' values."""
