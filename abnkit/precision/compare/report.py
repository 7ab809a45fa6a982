"""The report of `compare_precision`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from abnkit.precision.autocast_lists import describe_lists
from abnkit.precision.trace.findings import module_label
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN = 12


@dataclass(frozen=True)
class LayerError:
    """Holds a module's relative L2 errors by dtype. They are infinite where its values are.

    `inherited` is that of the module's inputs, or in backward of its outputs' gradients. `added` is
    that of its own ops on the reference's values, and None if 16 bits cannot hold those.
    """

    module: str
    phase: str
    inherited: dict[str, float | None]
    added: dict[str, float | None]


@dataclass(frozen=True)
class StepError:
    """Holds a whole step's error against float32. `refusal` is the error that it raised."""

    output: float
    gradient: float | None  # of all parameters as one vector; None if backward did not run
    finite: bool
    accurate: bool
    refusal: str | None = None

    def __str__(self) -> str:
        if self.refusal is not None:
            return f"raises {self.refusal}"
        if not self.finite:
            return "is not finite"
        gradient = "" if self.gradient is None else f" and {self.gradient:.2g} in the gradient"
        return f"is off by {self.output:.2g} in the output{gradient}"


@dataclass(frozen=True, repr=False)
class PrecisionComparison(Report):
    dtype: str
    autocast_lists: str | None  # None without autocast
    loss_scale: float  # in float16
    layers: tuple[LayerError, ...]
    steps: dict[str, StepError]  # with no module kept, by the dtype's name
    float32_modules: list[str]  # for `keep_float32`
    cured: StepError  # in `dtype`, with those
    trials: int
    patterns: list[str]  # the same modules, with a pattern in place of many names
    rounded_buffers: list[str]  # of those modules, which casting the model would round

    def title(self) -> str:
        how = "autocast" if self.autocast_lists else "the model cast"
        how = how if self.dtype.endswith("float16") else "products of rounded operands"
        return f"Error against float32, with {how}: the layers that add the most"

    def rows(self) -> list[Row]:
        return [
            {"module": module_label(layer.module), "phase": layer.phase}
            | {
                f"{dtype} {kind}": getattr(layer, kind)[dtype]
                for dtype in self.steps
                for kind in ("inherited", "added")
            }
            for layer in self.layers
        ]

    def shown_rows(self) -> list[Row]:
        rows = sorted(self.rows(), key=lambda row: -(row[f"{self.dtype} added"] or 0))
        return rows[:_MOST_SHOWN]

    def notes(self) -> list[str]:
        notes = [f"In {dtype} the step {step}." for dtype, step in self.steps.items()]
        if self.float32_modules:
            line = f"abnkit.keep_float32(model, {self.patterns})"
            if self.dtype.endswith("float16") and not self.autocast_lists:
                line += f".to(torch.{self.dtype})"
            elif not self.autocast_lists:  # whatever rounds the real products has to skip them
                line = f"Leave {self.patterns} out of {self.dtype}."
            search = f"The search ran {self.trials} steps"
            notes.append(f"{search}. With this cure the {self.dtype} step {self.cured}:\n  {line}")
            if buffers := self.rounded_buffers[:4]:
                notes.append(f"A cast rounds the buffers {buffers}, so apply the cure first.")
        elif self.cured.accurate:
            notes.append(f"In {self.dtype}, no module needs float32.")
        else:
            notes.append(f"No set of modules cures {self.dtype}: look at the inputs and the loss.")
        if self.loss_scale != 1:
            notes.append(f"float16 ran with a loss scale of {self.loss_scale:g}.")
        return notes + ([describe_lists(self.autocast_lists)] if self.autocast_lists else [])

    def plot(self) -> "Figure":
        from abnkit.precision.trace.range_plot import label_modules
        from abnkit.reports.figures import look_of, new_figure

        modules = list(dict.fromkeys(layer.module for layer in self.layers))
        phases = list(dict.fromkeys(layer.phase for layer in self.layers)) or ["forward"]
        figure = new_figure(9.5, 2.2 + 2.3 * len(phases))
        column = figure.subplots(len(phases), sharex=True, squeeze=False)[:, 0]
        for axes, phase in zip(column, phases, strict=True):
            layers = [layer for layer in self.layers if layer.phase == phase]
            for index, dtype in enumerate(self.steps):
                look = look_of(dtype, 3 * index)
                for kind, style in (("inherited", "-"), ("added", look.marker)):
                    points = [(modules.index(x.module), getattr(x, kind)[dtype]) for x in layers]
                    seen = [(x, y) for x, y in points if y and y < math.inf]
                    xs, ys = [x for x, _ in seen], [y for _, y in seen]
                    axes.plot(xs, ys, style, color=look.colour, ms=4, label=f"{dtype}, {kind}")
                broken = [modules.index(x.module) for x in layers if x.added[dtype] == math.inf]
                if broken:
                    top, label = axes.get_xaxis_transform(), f"{dtype} overflows"
                    axes.vlines(broken, 0, 1, look.colour, ":", transform=top, label=label)
            axes.set(ylabel=f"relative error, {phase}")
            if any(len(line.get_xdata()) for line in axes.lines):
                axes.set_yscale("log")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
        worst = sorted(self.layers, key=lambda layer: -(layer.added[self.dtype] or 0))
        label_modules(column[-1], modules, [layer.module for layer in worst])
        return figure

    def __repr__(self) -> str:
        return str(self)
