"""The share of an optimizer's updates that round away, for each dtype and learning rate."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import torch
from torch import Tensor, nn

from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import Range, checked
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Dtype = Literal["float16", "bfloat16", "float32"]


@dataclass(frozen=True)
class LostUpdates(Report):
    scale: float
    cases: tuple[Row, ...]

    def title(self) -> str:
        return f"Updates of AdamW that round away, in weights of deviation {self.scale:g}"

    def rows(self) -> list[Row]:
        return list(self.cases)

    def notes(self) -> list[str]:
        return [
            "lost is the share of updates that changed nothing, and never_moved that of weights.",
            "progress is how far the weights went along float64's path, as a share of it.",
        ]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import look_of, new_figure

        figure = new_figure()
        axes = figure.subplots()
        for index, dtype in enumerate(dict.fromkeys(row["dtype"] for row in self.cases)):
            points = sorted((x["rate"], x["lost"]) for x in self.cases if x["dtype"] == dtype)
            look = look_of(dtype, index)
            axes.plot(
                *zip(*points, strict=True), color=look.colour, marker=look.marker, label=dtype
            )
        axes.set(xlabel="learning rate", xscale="log", ylabel="share lost", title=self.title())
        axes.legend(frameon=False)
        return figure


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
    rates: Annotated[tuple[float, ...], Range(1e-12, 1), "learning rates"] = (
        1e-6,
        1e-5,
        5e-5,
        1e-4,
        1e-3,
        1e-2,
    ),
    scale: Annotated[float, Range(1e-4, 1e3), "the standard deviation of the weights"] = 0.02,
    steps: Annotated[int, Range(1, 10_000), "of the optimizer"] = 100,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> LostUpdates:
    """Each weight gets gradients with a steady part, and as much noise."""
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
    return LostUpdates(scale, tuple(rows))
