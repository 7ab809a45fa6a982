"""`monitor_precision`."""
