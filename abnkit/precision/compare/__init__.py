"""`compare_precision`."""
