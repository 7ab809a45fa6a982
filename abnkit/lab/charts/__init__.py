"""Draws rows of results from a description of the plot, for studies, sweeps and benchmarks."""
