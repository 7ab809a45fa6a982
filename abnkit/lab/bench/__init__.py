"""Implements `abnkit bench`. `parts.py` lists the benchmarks, and `runner.py` times them."""
