"""Measures each layer's error in 16 bits, and finds the modules that need float32."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import torch

from abnkit.lab.common.measure import Progress, no_progress, seeded
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.workload import Workload
from abnkit.lab.workload.parameters import takes_workload
from abnkit.precision import compare_precision
from abnkit.precision.compare.report import PrecisionComparison, StepError
from abnkit.precision.trace.findings import module_label
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Format = Literal["float16", "bfloat16", "tf32", "float8_e4m3fn", "float8_e5m2"]


@dataclass(frozen=True)
class ComparisonStudy(Report):
    """Prints as the comparison does, but has a row for each whole step, which suits a sweep."""

    comparison: PrecisionComparison
    by_layer: bool

    def title(self) -> str:
        return self.comparison.title()

    def rows(self) -> list[Row]:
        found = self.comparison
        if self.by_layer:
            return found.rows()
        rows = [self._row(dtype, dtype, step, []) for dtype, step in found.steps.items()]
        return [*rows, self._row("cured", found.dtype, found.cured, found.float32_modules)]

    def shown_rows(self) -> list[Row]:
        return self.comparison.shown_rows()

    def notes(self) -> list[str]:
        return self.comparison.notes()

    def plot(self) -> "Figure":
        return self.comparison.plot()

    def _row(self, run: str, dtype: str, step: StepError, kept: list[str]) -> Row:
        layers = [] if kept else self.comparison.layers
        worst = max(layers, key=lambda layer: layer.added[dtype] or 0, default=None)
        return {
            "run": run,
            "output_error": step.output,
            "gradient_error": step.gradient,
            "finite": step.finite,
            "accurate": step.accurate,
            "worst_module": worst and module_label(worst.module),
            "float32_count": len(kept),
            "float32_modules": " ".join(map(module_label, kept)),
            "error": step.refusal,
        }


@checked
@takes_workload(synthetic=True, without=["blocks"])
def run(
    workload: Workload,
    *,
    dtype: Annotated[Format, "the format to make accurate"] = "float16",
    autocast: Annotated[bool, "without it, the model is cast"] = True,
    autocast_lists: Annotated[Literal["cuda", "cpu"], "whose op lists a CPU follows"] = "cuda",
    tolerance: Annotated[float | None, Range(1e-6, 0.99), "of each output's error"] = None,
    by_layer: Annotated[bool, "write a row for each layer, not for each whole step"] = False,
    progress: Progress = no_progress,
) -> ComparisonStudy:
    with seeded(workload.seed or 0, torch.device(workload.device)):
        step = workload.stock
        progress("comparing, and searching for the modules that need float32", 0)
        with workload.explaining_failures():
            comparison = compare_precision(
                *(step.model, *step.inputs),
                kwargs=step.kwargs,
                loss=step.loss,
                dtype=dtype if dtype == "tf32" else getattr(torch, dtype),
                autocast=autocast,
                tolerance=tolerance,
                autocast_lists=autocast_lists,
            )
    return ComparisonStudy(comparison, by_layer)
