"""The parts of `abnkit bench`, and the speed experiments."""
