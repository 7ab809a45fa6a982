class BuildError(RuntimeError):
    """A library could not be built or loaded. The message says why, and what to do."""
