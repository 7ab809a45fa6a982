"""`trace_precision`."""
