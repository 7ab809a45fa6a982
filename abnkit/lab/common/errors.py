class InputError(ValueError):
    """Something that the user gave cannot be used. The command line prints it with no traceback."""


def first_line(error: BaseException, *, brief: bool = False) -> str:
    """The error's type and first line. A `brief` one is cut to fit inside a sentence."""
    kind, text = f"{type(error).__name__}: ", str(error)
    if not brief:
        return kind + text.partition("\n")[0]
    line = text.strip().partition("\n")[0].rstrip(".")[:300]
    return line if isinstance(error, InputError) else kind + line
