"""Measures each layer's error in 16 bits, and finds the modules that need float32."""

from typing import Annotated, Literal

import torch

from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.measure import Progress, no_progress, seeded
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.workload import Workload
from abnkit.lab.workload.parameters import takes_workload
from abnkit.precision import compare_precision
from abnkit.precision.compare.report import PrecisionComparison, StepError
from abnkit.precision.trace.findings import module_label
from abnkit.reports import Row

Format = Literal["float16", "bfloat16", "tf32", "float8_e4m3fn", "float8_e5m2"]


@checked
@takes_workload(synthetic=True, without=["blocks"])
def run(
    workload: Workload,
    *,
    dtype: Annotated[Format, "the format to make accurate"] = "float16",
    autocast: Annotated[bool, "use autocast; otherwise the model is cast"] = True,
    autocast_lists: Annotated[
        Literal["cuda", "cpu"], "the autocast rules that a CPU follows"
    ] = "cuda",
    tolerance: Annotated[float | None, Range(1e-6, 0.99), "the largest relative error"] = None,
    by_layer: Annotated[bool, "write a row for each layer, not for each whole step"] = False,
    progress: Progress = no_progress,
) -> StudyReport:
    with seeded(workload.seed or 0, torch.device(workload.device)):
        step = workload.stock
        progress("comparing, and searching for the modules that need float32", 0)
        with workload.explaining_failures():
            found = compare_precision(
                *(step.model, *step.inputs),
                kwargs=step.kwargs,
                loss=step.loss,
                dtype=dtype if dtype == "tf32" else getattr(torch, dtype),
                autocast=autocast,
                tolerance=tolerance,
                autocast_lists=autocast_lists,
            )
    # A row for each whole step suits a sweep. The printed table is the one of the layers.
    rows = [_row(found, name, step, []) for name, step in found.steps.items()]
    rows.append(_row(found, found.dtype, found.cured, found.float32_modules) | {"run": "cured"})
    rows = found.rows() if by_layer else rows
    return StudyReport(found.title(), rows, found.plot, found.shown_rows(), found.notes())


def _row(found: PrecisionComparison, dtype: str, step: StepError, kept: list[str]) -> Row:
    layers = [] if kept else found.layers
    worst = max(layers, key=lambda layer: layer.added[dtype] or 0, default=None)
    return {
        "run": dtype,
        "output_error": step.output,
        "gradient_error": step.gradient,
        "finite": step.finite,
        "accurate": step.accurate,
        "worst_module": worst and module_label(worst.module),
        "float32_count": len(kept),
        "float32_modules": " ".join(map(module_label, kept)),
        "error": step.refusal,
    }
