"""Makes figures without pyplot, so that they need no display and change no global state."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter


class Look(NamedTuple):
    """Styles a series. Markers and hatches tell series apart without colour vision."""

    colour: str
    marker: str
    hatch: str


# A method looks the same in every figure. Most colours are from the palettes of Okabe and Ito, and
# of Tol. Stock and the first other series are dark because they are the ones that fail in the
# studies, and the float64 reference is pale because it never does.
_METHOD_LOOKS = {
    "stock": Look("#555555", "o", ""),
    "checkpoint": Look("#e69f00", "s", "//"),
    "inplace": Look("#0072b2", "D", ".."),
    "recompute": Look("#009e73", "^", "\\\\"),
    "recompute8": Look("#56b4e9", "v", "xx"),
    "planned": Look("#882255", "*", "||"),
    "compile": Look("#d55e00", "P", "--"),
    "abnkit": Look("#0072b2", "D", ".."),
    "inplace_abn": Look("#cc79a7", "X", "oo"),
    "float64": Look("#aaaaaa", "+", "++"),
}
# A layer looks like the method that it implements.
_METHOD_LOOKS |= dict.fromkeys(("InPlaceABN", "GroupNormAct"), _METHOD_LOOKS["inplace"])
_METHOD_LOOKS["convert"] = _METHOD_LOOKS["recompute"]
_OTHER_LOOKS = (
    Look("#b2182b", "X", "oo"),
    Look("#117733", "<", "++"),
    Look("#999933", ">", "**"),
    Look("#332288", "p", "/"),
    Look("#44aa99", "h", "\\"),
    Look("#661100", "d", "x"),
)


def look_of(name: str, index: int = 0) -> Look:
    """Returns a method's own style, or for any other series the style at its `index`."""
    return _METHOD_LOOKS.get(name, _OTHER_LOOKS[index % len(_OTHER_LOOKS)])


class _ShownFigure(Figure):
    def _repr_png_(self) -> bytes:
        return png_bytes(self, dpi=90)


def new_figure(width: float = 7, height: float = 3.6) -> Figure:
    """Returns a figure, sized in inches, that Jupyter shows as a picture."""
    return _ShownFigure(figsize=(width, height), layout="constrained")


def png_bytes(figure: Figure, dpi: int = 130) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def as_text(name: object) -> str:
    """Escapes a user's text for a label, where dollar signs would start a formula."""
    return str(name).replace("$", r"\$")


def formula_error(label: str) -> str | None:
    """Returns why Matplotlib cannot draw the formulas in a label, or None if it can."""
    try:
        if len(re.findall(r"(?<!\\)\$", label)) > 1:
            MathTextParser("path").parse(label.replace("\n", " "))
    except ValueError as error:
        return str(error).strip().rpartition("\n")[2]
    return None


def wrapped(label: str, inches: float, font_size: float) -> str:
    """Breaks each line of a label at about that length, unless that could split a formula."""
    width = max(12, int(120 * inches / font_size))
    return "\n".join(
        line if re.search(r"(?<!\\)\$", line) else textwrap.fill(line, width)
        for line in label.split("\n")
    )


def number_labels(values: Sequence[float]) -> list[str]:
    """Writes all values as decimals, or all with powers of ten if any is very large or small."""
    if all(value == 0 or 1e-3 <= abs(value) < 1e6 for value in values):
        return [f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}" for value in values]

    def power(value: float) -> str:
        digits, exponent = f"{value:.3e}".split("e")
        factor = "" if float(digits) == 1 else rf"{float(digits):g}{{\times}}"
        return rf"$\mathdefault{{{factor}10^{{{int(exponent)}}}}}$" if value else "0"

    return list(map(power, values))


def mark_log_axis(axis: Axis) -> None:
    """Labels a log axis in one notation. Call it once the axis has its limits."""
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low)
    locator = LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,), numticks=8)
    ticks = (MaxNLocator(5) if decades < 1 else locator).tick_values(low, high)
    shown = [tick for tick in ticks if low <= tick <= high]
    axis.set_ticks(shown, number_labels(shown))
    axis.set_minor_formatter(NullFormatter())
