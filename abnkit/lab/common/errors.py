class InputError(ValueError):
    """Something that the user gave cannot be used. The command line prints it with no traceback."""
