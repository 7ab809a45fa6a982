"""Defines the error for bad input, and describes other errors in a line."""

import torch


class InputError(ValueError):
    """Something that the user gave cannot be used. The command line prints it with no traceback."""


def first_line(error: BaseException, *, brief: bool = False) -> str:
    """Returns the error's type and first line. With `brief`, it is cut to fit in a sentence."""
    kind, text = f"{type(error).__name__}: ", str(error)
    if not brief:
        return kind + text.partition("\n")[0]
    line = text.strip().partition("\n")[0].rstrip(".")[:300]
    return line if isinstance(error, InputError) else kind + line


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError, and a rank's error arrives as text.
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
    has_sign = any(sign in str(error).lower() for sign in signs)
    return has_sign or isinstance(error, MemoryError | torch.OutOfMemoryError)
