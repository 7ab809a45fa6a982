"""Watches a whole run for overflows and stalls."""
