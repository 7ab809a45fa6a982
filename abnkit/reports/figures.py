"""Figures are made without pyplot, so they need no display and change no global state."""

import io
from typing import NamedTuple

from matplotlib.figure import Figure


class Look(NamedTuple):
    """Markers and hatches tell the methods apart without colour vision."""

    colour: str
    marker: str
    hatch: str


# From the palettes of Okabe and Ito, and of Tol. A method looks the same in every figure.
_METHOD_LOOKS = {
    "stock": Look("#999999", "o", ""),
    "checkpoint": Look("#e69f00", "s", "//"),
    "inplace": Look("#0072b2", "D", ".."),
    "recompute": Look("#009e73", "^", "\\\\"),
    "recompute8": Look("#56b4e9", "v", "xx"),
    "planned": Look("#882255", "*", "||"),
    "compile": Look("#d55e00", "P", "--"),
    "abnkit": Look("#0072b2", "D", ".."),
    "float64": Look("#000000", "+", "++"),
}
# A layer looks like the method that it implements.
_METHOD_LOOKS |= dict.fromkeys(("InPlaceABN", "GroupNormAct"), _METHOD_LOOKS["inplace"])
_METHOD_LOOKS |= dict.fromkeys(("ABN", "convert"), _METHOD_LOOKS["recompute"])
_OTHER_LOOKS = (
    Look("#cc79a7", "X", "oo"),
    Look("#117733", "<", "++"),
    Look("#999933", ">", "**"),
    Look("#332288", "p", "/"),
    Look("#44aa99", "h", "\\"),
    Look("#661100", "d", "x"),
)


def look_of(name: str, index: int = 0) -> Look:
    """A method's look, or for any other series the one at its `index`."""
    return _METHOD_LOOKS.get(name, _OTHER_LOOKS[index % len(_OTHER_LOOKS)])


class _ShownFigure(Figure):
    def _repr_png_(self) -> bytes:
        return png_bytes(self, dpi=90)


def new_figure(width: float = 7, height: float = 3.6) -> Figure:
    """A figure, sized in inches, that Jupyter shows as a picture."""
    return _ShownFigure(figsize=(width, height), layout="constrained")


def png_bytes(figure: Figure, dpi: int = 130) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def as_text(name: object) -> str:
    """A user's name for a label, where dollar signs would start a formula."""
    return str(name).replace("$", r"\$")
