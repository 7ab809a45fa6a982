"""Holds the errors, parameters, timers, result files and processes that the whole lab uses."""
