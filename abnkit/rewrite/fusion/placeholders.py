"""A stand-in for any value that is not known, with which a forward can be walked with no input."""

import dis
import inspect
from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor

_OPERATORS = (
    "add sub mul truediv floordiv mod pow matmul and or xor "
    "radd rsub rmul rtruediv rfloordiv rmod rpow rmatmul rand ror rxor "
    "neg invert abs lt le gt ge eq ne getitem setitem call enter setattr"
)


class Placeholder:
    """It passes for a tensor, is false, and forgets whatever is stored in it."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Tensor

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> Iterator[Self]:
        """Only for `n, c, h, w = x.shape`, where the code says how many."""
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        steps = dis.get_instructions(caller.f_code)
        step = next(step for step in steps if step.offset >= caller.f_lasti)
        if step.opname != "UNPACK_SEQUENCE":
            raise TypeError("it loops over a tensor")
        return iter([self] * step.argval)

    def __exit__(self, *_: object) -> None:
        pass


for _name in _OPERATORS.split():
    setattr(Placeholder, f"__{_name}__", lambda self, *args, **kwargs: self)
