"""Measures the share of updates that are lost to rounding, by dtype and learning rate."""

import itertools
from typing import Annotated

import torch
from torch import Tensor, nn

from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.workload.steps import Dtype

_RATES = (1e-6, 1e-5, 5e-5, 1e-4, 1e-3, 1e-2)
_REMARKS = (
    "lost is the share of updates that changed nothing. never_moved is the share of weights that "
    "no update changed.",
    "progress is the share of float64's change in the weights that this dtype achieved.",
)


def _path(start: Tensor, gradients: Tensor, rate: float, dtype: torch.dtype) -> Tensor:
    """Returns the weights before and after each step. Only they are rounded to `dtype`."""
    weights, path = nn.Parameter(start.clone()), [start]
    optimizer = torch.optim.AdamW([weights], rate)
    for weights.grad in gradients:
        optimizer.step()
        weights.data.copy_(weights.detach().to(dtype))
        path.append(weights.detach().clone())
    return torch.stack(path)


@checked
def run(
    *,
    dtypes: tuple[Dtype, ...] = ("float16", "bfloat16", "float32"),
    rates: Annotated[tuple[float, ...], Range(1e-12, 1), "learning rates"] = _RATES,
    scale: Annotated[float, Range(1e-4, 1e3), "the standard deviation of the weights"] = 0.02,
    steps: Annotated[int, Range(1, 10_000), "optimizer steps"] = 100,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> StudyReport:
    """Each weight's gradient is a constant plus noise of the same size."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(steps + 2, 4096, generator=generator, dtype=torch.float64).to(device)
    gradients, cases, rows = values[2:] + values[1], list(itertools.product(dtypes, rates)), []
    for index, (name, rate) in enumerate(cases):
        progress(f"{name}, rate {rate:g}", index / len(cases))
        dtype = getattr(torch, name)
        start = (values[0] * scale).to(dtype).double()
        path, exact = (_path(start, gradients, rate, each) for each in (dtype, torch.float64))
        unchanged, moved, wanted = path.diff(dim=0) == 0, path[-1] - start, exact[-1] - start
        rows.append(
            {
                "dtype": name,
                "rate": rate,
                "lost": float(unchanged.double().mean()),
                "never_moved": float(unchanged.all(0).double().mean()),
                "progress": float(moved @ wanted / (wanted @ wanted)),
            }
        )
    plot = Plot(
        "rate", "lost", series=("dtype",), log_x=True, x_label="learning rate", y_label="share lost"
    )
    heading = f"Updates of AdamW that round away, in weights of deviation {scale:g}"
    return StudyReport(heading, rows, [Chart(plot, rows)], remarks=_REMARKS)
