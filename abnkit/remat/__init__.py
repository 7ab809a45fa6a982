"""Recomputes saved tensors in backward: it loads the C++ engine, and plans memory budgets."""
