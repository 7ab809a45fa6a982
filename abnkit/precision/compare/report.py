"""Holds the report that `compare_precision` gives."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from abnkit.precision.autocast_lists import describe_lists
from abnkit.precision.trace.findings import module_label
from abnkit.precision.trace.report import TextReport, label_modules, stacked_panels
from abnkit.reports import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN = 12


@dataclass(frozen=True)
class LayerError:
    """Holds a module's relative L2 errors by dtype. They are infinite where its values are.

    `inherited` is the error of the module's inputs, or in backward of its outputs' gradients.
    `added` is the error of its own ops on exact inputs. It is None if the dtype cannot hold those.
    """

    module: str
    phase: str
    inherited: dict[str, float | None]
    added: dict[str, float | None]


@dataclass(frozen=True)
class StepError:
    """Holds a whole step's error against float32. `refusal` is the error that it raised."""

    output: float
    gradient: float | None  # It covers all parameters, and is None if backward did not run.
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
class PrecisionComparison(TextReport):
    dtype: str
    autocast_lists: str | None  # It is None without autocast.
    loss_scale: float  # The float16 steps ran with it.
    layers: tuple[LayerError, ...]
    steps: dict[str, StepError]  # These ran with no module in float32. A dtype's name is the key.
    float32_modules: list[str]  # Pass these names to `keep_float32`.
    cured: StepError  # This step ran in `dtype`, with those modules in float32.
    trials: int
    patterns: list[str]  # These name the same modules, with a pattern in place of many names.
    rounded_buffers: list[str]  # Casting the model would round these buffers of those modules.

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
            # For TF32 and float8, the user leaves these modules out of that format.
            elif not self.autocast_lists:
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
        modules = list(dict.fromkeys(layer.module for layer in self.layers))
        phases = list(dict.fromkeys(layer.phase for layer in self.layers)) or ["forward"]
        with stacked_panels(len(phases)) as panels:
            for axes, phase in zip(panels, phases, strict=True):
                layers = {modules.index(x.module): x for x in self.layers if x.phase == phase}
                for dtype in self.steps:
                    _draw_errors(axes, layers, dtype)
                axes.set(ylabel=f"relative error, {phase}")
        worst = sorted(self.layers, key=lambda layer: -(layer.added[self.dtype] or 0))
        label_modules(panels[-1], modules, [layer.module for layer in worst])
        return cast("Figure", panels[0].figure)


def _draw_errors(axes: Any, layers: dict[int, LayerError], dtype: str) -> None:
    from abnkit.reports.figures import look_of

    look = look_of(dtype, 3 if dtype == "bfloat16" else 0)
    for kind, style in (("inherited", "-"), ("added", look.marker)):
        errors = {place: getattr(layer, kind)[dtype] for place, layer in layers.items()}
        if seen := {place: error for place, error in errors.items() if error and error < math.inf}:
            label = f"{dtype}, {kind}"
            axes.semilogy([*seen], [*seen.values()], style, color=look.colour, ms=4, label=label)
    if broken := [place for place, layer in layers.items() if layer.added[dtype] == math.inf]:
        top, label = axes.get_xaxis_transform(), f"{dtype} overflows"
        axes.vlines(broken, 0, 1, look.colour, ":", transform=top, label=label)
