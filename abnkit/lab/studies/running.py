"""Shows how running statistics in 16 bits overflow, stop changing, or fail only in eval mode."""

import itertools
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.measure import Progress, no_progress, relative_error
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.accuracy import OUTPUT_TOLERANCES, HalfDtype
from abnkit.nn import ABN
from abnkit.reports import Row

_BATCH = 1024


class _WideBuffers(nn.BatchNorm1d):
    """Keeps 16-bit weights and float32 buffers, a common workaround that fails in eval mode."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(1, momentum=momentum, dtype=dtype)
        self.running_mean, self.running_var = self.running_mean.float(), self.running_var.float()

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            inv_std = (self.running_var + self.eps).rsqrt()
            return (input - self.running_mean) * inv_std * self.weight + self.bias
        variance, mean = torch.var_mean(input.float(), 0)
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance, self.momentum)
        return F.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)


_NORMS: dict[str, Callable[[float, torch.dtype], nn.BatchNorm1d | ABN]] = {
    "stock": lambda momentum, dtype: nn.BatchNorm1d(1, momentum=momentum).to(dtype),
    "buffers32": _WideBuffers,
    "norm32": lambda momentum, _: nn.BatchNorm1d(1, momentum=momentum),
    "abnkit": lambda momentum, dtype: ABN(1, momentum=momentum, activation="identity").to(dtype),
    "float64": lambda momentum, _: nn.BatchNorm1d(1, momentum=momentum).double(),
}


class _Trained(NamedTuple):
    history: Tensor  # (2, steps): mean and variance
    last_output: Tensor
    eval_output: Tensor | None
    message: str | None  # the error that eval mode raised


@torch.no_grad()
def _train(norm: nn.BatchNorm1d | ABN, batches: Tensor) -> _Trained:
    """Trains on all the batches but the last, and evaluates on the last."""

    def forward(x: Tensor) -> Tensor:
        return F.linear(norm(x), x.new_ones(1, 1))

    assert norm.running_mean is not None and norm.running_var is not None
    history = []
    for x in batches[:-1]:
        output = forward(x)
        history.append(torch.cat([norm.running_mean, norm.running_var]))
    norm.eval()
    try:
        eval_output, message = forward(batches[-1]), None
    except RuntimeError as error:
        eval_output, message = None, str(error).partition("\n")[0]
    return _Trained(torch.stack(history, 1).double(), output, eval_output, message)


def _accuracy_of(found: _Trained, exact: _Trained, tolerance: float) -> Row:
    history, finite = found.history, found.history.isfinite()
    overflows = (~finite.all(0)).nonzero().flatten().tolist()
    stalled = float((history.diff() == 0)[finite[:, 1:]].double().mean())
    training_error, eval_error = relative_error([found.last_output], [exact.last_output]), None
    if found.eval_output is not None and exact.eval_output is not None:
        eval_error = relative_error([found.eval_output], [exact.eval_output])
    return {
        "running_mean": float(history[0, -1]),
        "running_var": float(history[1, -1]),
        "overflow_step": overflows[0] + 1 if overflows else None,
        "stalled_share": 0.0 if math.isnan(stalled) else stalled,  # updates that changed nothing
        "training": accuracy.classify(training_error, tolerance),
        "eval": "raises" if eval_error is None else accuracy.classify(eval_error, tolerance),
        "eval_error": eval_error,
        "message": found.message,
    }


@checked
def run(
    *,
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    mean: Annotated[float, "the mean of the values"] = 10.0,
    deviations: Annotated[tuple[float, ...], Range(0), "standard deviations"] = (3.0, 300.0),
    momentum: Annotated[float, Range(0, 1), "the weight of each new batch"] = 0.01,
    steps: Annotated[int, Range(2, 100_000), f"training steps of {_BATCH:,} values"] = 600,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> StudyReport:
    """Every norm sees the same batches of one channel in training, and then one more in eval."""
    cases = list(itertools.product(dtypes, deviations))
    rows, curves = list[Row](), list[Row]()
    for index, (dtype, deviation) in enumerate(cases):
        progress(f"{dtype}, deviation {deviation:g}", index / len(cases))
        x = accuracy.normal_values((steps + 1, _BATCH, 1), mean, deviation, dtype, seed).to(device)
        trained = {
            method: _train(
                make(momentum, x.dtype).to(device), x.double() if method == "float64" else x
            )
            for method, make in _NORMS.items()
        }
        for method, found in trained.items():
            case = {"dtype": dtype, "deviation": deviation, "method": method}
            rows.append(case | _accuracy_of(found, trained["float64"], OUTPUT_TOLERANCES[dtype]))
            curves += (
                case | {"step": step, "running_mean": running_mean, "running_variance": variance}
                for step, (running_mean, variance) in enumerate(found.history.T.tolist(), 1)
            )
    plots = [
        Plot("step", y, series=("method",), panels=("dtype", "deviation"), x_label="training step")
        for y in ("running_mean", "running_variance")
    ]
    raised = ["{method} in {dtype} raises: {message}".format(**r) for r in rows if r["message"]]
    return StudyReport(
        f"Running statistics of values with mean {mean:g}, momentum {momentum:g}",
        rows,
        [Chart(plot, curves, min(len(cases), 4), share_y=False, hollow=True) for plot in plots],
        [{name: value for name, value in row.items() if name != "message"} for row in rows],
        [
            "stock is nn.BatchNorm1d and abnkit is ABN, both cast to the dtype.",
            "buffers32 casts only the weights; norm32 leaves nn.BatchNorm1d in float32.",
            "A linear layer in the dtype follows each norm. Errors are relative to float64.",
            *dict.fromkeys(raised),
        ],
    )
