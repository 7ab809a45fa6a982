"""Measures the gradient error from inverting the output, by bias / weight or layer by layer."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit import ops
from abnkit.functional.call import absolute_scale
from abnkit.functional.kept_channels import keep_limit_for
from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress, relative_error, seeded
from abnkit.lab.common.parameters import DTYPES, Range, checked
from abnkit.lab.data import photos
from abnkit.lab.models.building import build_model
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.accuracy import GRADIENT_TOLERANCES
from abnkit.lab.workload.arguments import (
    Inputs,
    ModelArgs,
    Shape,
    Weights,
    batch_and_sample,
    model_keywords,
)
from abnkit.lab.workload.description import Workload, takes_batch
from abnkit.lab.workload.steps import Dtype
from abnkit.memory.step import Step
from abnkit.nn import ABN
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.formulas import per_channel
from abnkit.ops.layout import dense
from abnkit.reports import Row
from abnkit.reports.report import grouped

_RATIOS = (0.25, 1.0, 4.0, 7.0, 16.0, 23.0, 64.0, 250.0, 1000.0, 4000.0)
_BATCH, _RESOLUTION = 4, 128
_SHAPE = (4, 64, 16, 16)
_SIGNS = {"both": (1.0, -1.0), "positive": (1.0, 1.0), "negative": (-1.0, -1.0)}
_Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm | ABN
_MOST_NAMED = 8
_REMARKS = (
    "Each figure is the larger relative error of two gradients, the weight's and the input's.",
    "invert-all inverts every channel. inplace is InPlaceABN, which saves the input of the "
    "channels that it cannot invert well.",
)


class LayerCase(NamedTuple):
    """Holds a layer and its input. The parameters are float32, so only `x` causes errors."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    eps: float
    activation: str
    slope: float


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor
    kept_share: float | None = None  # the share of channels whose input was saved


def by_stock_layers(layer: LayerCase, grad: Tensor) -> Gradients:
    x, weight = (tensor.detach().requires_grad_() for tensor in (layer.x, layer.weight))
    with torch.enable_grad():
        y = F.batch_norm(x, None, None, weight, layer.bias, True, eps=layer.eps)
        z = ACTIVATIONS[CODES[layer.activation]].value(y, layer.slope)
    grad_x, grad_weight = torch.autograd.grad(z, (x, weight), grad)
    return Gradients(grad_x, grad_weight)


def by_inverting(layer: LayerCase, grad: Tensor, keep_limit: float) -> Gradients:
    """Calls the ops of `InPlaceABN` directly, because the layer's limit cannot be changed."""
    x, activation = dense(layer.x), (CODES[layer.activation], layer.slope)
    settings = (ops.Running(), True, 0.0, layer.eps, *activation, keep_limit, None)
    out, *saved = ops.forward(x, None, layer.weight, layer.bias, None, False, *settings)
    grad_x, _, grad_weight, _ = ops.kernels_for(out).backward(
        grad, out, None, *saved, *activation, None, True, (True, False), layer.weight.dtype, None
    )
    slots = saved[-1]
    return Gradients(grad_x, grad_weight, float((slots >= 0).double().mean()))


METHODS: dict[str, Callable[[LayerCase, Tensor], Gradients]] = {
    "stock": by_stock_layers,
    "invert-all": lambda layer, grad: by_inverting(layer, grad, math.inf),
    "inplace": lambda layer, grad: by_inverting(layer, grad, keep_limit_for(layer.x.dtype)),
}


def gradient_errors(layer: LayerCase, seed: int) -> Iterator[Row]:
    """Yields each method's relative L2 errors, for one random gradient of the output."""
    wide = layer._replace(
        x=layer.x.double(), weight=layer.weight.double(), bias=layer.bias.double()
    )
    grad = _gradient_away_from_the_kink(wide, seed).to(layer.x.dtype)
    exact = by_stock_layers(wide, grad.double())
    scale = _loss_scale(grad, exact.x)
    for method, differentiate in METHODS.items():
        found = differentiate(layer, grad * scale)
        yield {
            "method": method,
            "weight_error": relative_error([found.weight], [exact.weight * scale]),
            "input_error": relative_error([found.x], [exact.x * scale]),
            "kept_share": found.kept_share,
        }


def _gradient_away_from_the_kink(layer: LayerCase, seed: int) -> Tensor:
    """Returns a random gradient that is 0 where rounding could change the activation's slope."""
    y = F.batch_norm(layer.x, None, None, layer.weight, layer.bias, True, eps=layer.eps)
    margin = 1e-4 * per_channel(layer.weight.abs() + layer.bias.abs(), y)
    # With the input's own seed, the gradient would equal the input.
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(seed + 1))
    return grad.to(y.device) * (y.abs() > margin)


def _loss_scale(*gradients: Tensor) -> float:
    """Returns a power of two that keeps small gradients in range, as a loss scaler would."""
    largest = max(float(gradient.abs().max()) for gradient in gradients)
    return 2.0 ** (12 - math.frexp(largest)[1])


@checked
def run(
    *,
    dtypes: tuple[Dtype, ...] = ("float16", "bfloat16", "float32"),
    activation: Literal["leaky_relu", "elu"] = "leaky_relu",
    slopes: Annotated[
        tuple[float, ...] | None,
        Range(1e-12, 1),
        "leaky slopes or ELU alphas (default: 0.2 0.01 1e-5; for a model 0.01; for ELU 1)",
    ] = None,
    ratios: Annotated[tuple[float, ...], Range(1e-3, 10**9), "|bias| / weight"] = _RATIOS,
    biases: Annotated[Literal["both", "positive", "negative"], "the signs of the biases"] = "both",
    model: Annotated[
        str | None, "a built-in name or package.module:factory, whose layers are studied"
    ] = None,
    model_args: ModelArgs = (),
    weights: Weights = None,
    classes: Annotated[int | None, Range(1), "the number of classes in the checkpoint"] = None,
    images: Annotated[Path | None, "a folder of photographs, in place of three samples"] = None,
    batch: Annotated[int | None, Range(2, 4096), "the number of crops"] = _BATCH,
    resolution: Annotated[int, Range(1, 8192), "the side of a crop, in pixels"] = _RESOLUTION,
    shape: Shape = (),
    inputs: Inputs = None,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> StudyReport:
    """Compares stock layers, inverting every channel, and `InPlaceABN`, which inverts most."""
    if model is None and (weights, classes, images) != (None, None, None):
        raise InputError("weights, classes and images need a model, such as resnet50")
    if model is None and (model_args or shape or inputs):
        raise InputError("model_args, shape and inputs need a model, such as resnet50")
    if slopes is None:
        slopes = (1.0,) if activation == "elu" else (0.01,) if model else (0.2, 0.01, 1e-5)

    def measure(name: str | None, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Row]:
        ratio, rows = float(f"{(bias / weight).abs().nan_to_num(0, torch.inf).max():.6g}"), []
        for dtype, slope in itertools.product(dtypes, slopes):
            case = {"layer": name, "ratio": ratio, "dtype": dtype, "slope": slope}
            layer = LayerCase(x.to(DTYPES[dtype]), weight, bias, eps, activation, slope)
            for errors in gradient_errors(layer, seed):
                verdict = accuracy.classify(_worse_error(errors), GRADIENT_TOLERANCES[dtype])
                rows.append(case | errors | {"verdict": verdict})
        return rows

    rows: list[Row] = []
    if model is None:
        x = accuracy.normal_values(_SHAPE, 0.0, 1.0, "float32", seed).to(device)
        bias = x.new_tensor(_SIGNS[biases]).repeat(_SHAPE[1] // 2)
        for index, ratio in enumerate(ratios):
            progress(f"bias / weight {ratio:g}", index / len(ratios))
            rows += measure(None, x, bias.abs() / ratio, bias, accuracy.EPS)
        return _ratios_report(activation, rows)

    where = torch.device(device)
    with seeded(seed, where):
        if shape or inputs:
            # The batch of the shape or the inputs overrides the default one.
            count, sample = batch_and_sample(
                shape, None if batch == _BATCH else batch, lone_is_sample=True
            )
            step = Workload(
                model,
                model_args=model_args,
                weights=weights,
                classes=classes,
                images=images,
                batch=count or (batch if takes_batch(inputs) else None),
                shape=sample,
                size=None if resolution == _RESOLUTION else resolution,
                inputs=inputs,
                seed=None,
                device=device,
                synthetic=True,
            ).stock
        else:
            paths = photos.photos_in(images)
            x = photos.crop_batch(paths, batch or _BATCH, resolution)[0].to(where)
            keywords = model_keywords(model_args)
            network = build_model(model, weights=weights, classes=classes, arguments=keywords)
            step = Step(network.to(where), (x,), {})
        found = _norm_inputs(step)
    for index, (name, (norm, x)) in enumerate(found.items()):
        progress(name, index / len(found))
        rows += measure(name, x, *_parameters(norm, x), norm.eps)
    description = f"{model} with {weights.name}" if weights else f"{model} as built"
    return _layers_report(activation, rows, description)


def _norm_inputs(step: Step) -> dict[str, tuple[_Norm, Tensor]]:
    """Returns each norm by name, with its first input in a float32 pass in training mode."""
    inputs: dict[str, tuple[_Norm, Tensor]] = {}

    def record(name: str, norm: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if name not in inputs:
            inputs[name] = norm, [*args, *kwargs.values()][0].clone()

    for name, module in step.model.float().named_modules():
        if isinstance(module, _Norm):
            module.register_forward_pre_hook(partial(record, name), with_kwargs=True)
    try:
        with torch.no_grad():
            step.output()
    except Exception as error:
        raise InputError(
            f"the model fails on images of shape {step.shape}: {type(error).__name__}: {error}"
        ) from error
    if not inputs:
        raise InputError("the model ran no BatchNorm or ABN layer, so there is nothing to invert")
    return inputs


def _parameters(norm: _Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    weight = x.new_ones(x.size(1)) if norm.weight is None else norm.weight.detach()
    if isinstance(norm, ABN) and norm.scale == "abs" and norm.affine:
        weight = absolute_scale(weight, norm.eps)
    return weight, torch.zeros_like(weight) if norm.bias is None else norm.bias.detach()


def _worse_error(row: Row) -> float:
    return float(max(row["weight_error"], row["input_error"], key=accuracy.severity))


def _ratios_report(activation: str, rows: list[Row]) -> StudyReport:
    drawn = [row | {"error": _worse_error(row)} for row in rows]
    table = [
        accuracy.verdicts_by_method(group, "dtype", "slope", "ratio")[0]
        | {"channels kept": f"{group[-1]['kept_share']:.0%}"}  # the last method is inplace
        for curve in grouped(drawn, ["dtype", "slope"]).values()
        for group in grouped(curve, ["ratio"]).values()
    ]
    plot = Plot("ratio", "error", log_x=True, x_label="|bias| / weight")
    heading = f"Gradient error of BatchNorm and {activation} against |bias| / weight"
    return StudyReport(heading, rows, [_chart(activation, drawn, plot)], table, _REMARKS)


def _layers_report(activation: str, rows: list[Row], model: str) -> StudyReport:
    layers = list(dict.fromkeys(row["layer"] for row in rows))
    drawn = [r | {"error": _worse_error(r), "number": layers.index(r["layer"]) + 1} for r in rows]
    table, remarks = [], list(_REMARKS)
    for (dtype, slope, method), group in grouped(drawn, ["dtype", "slope", "method"]).items():
        errors = [accuracy.severity(row["error"]) for row in group]
        worst = group[errors.index(max(errors))]
        kept = [row["kept_share"] for row in group if row["kept_share"] is not None]
        wrong = [row["layer"] for row in group if row["verdict"] != "right"]
        table.append(
            {"dtype": dtype, "slope": slope, "method": method}
            | {"layers right": f"{len(group) - len(wrong)} of {len(group)}"}
            | {"median error": f"{statistics.median(errors):.1e}"}
            | {"worst error": f"{worst['error']:.1e}", "worst layer": worst["layer"]}
            | {"channels kept, mean": f"{statistics.mean(kept):.1%}" if kept else None}
        )
        if wrong:
            named = ", ".join(wrong[:_MOST_NAMED]) + (", ..." if wrong[_MOST_NAMED:] else "")
            remarks.append(f"{method}, {dtype}, slope {slope:g}, misses the tolerance at {named}")
    plot = Plot("number", "error", lines=False, x_label="norm layer, in the order of the calls")
    heading = f"Gradient error of each norm of {model}, under {activation}"
    return StudyReport(heading, rows, [_chart(activation, drawn, plot)], table, remarks)


def _chart(activation: str, rows: list[Row], plot: Plot) -> Chart:
    name = "alpha" if activation == "elu" else "slope"
    by_slope = [
        row | {name: row["slope"]} for own in grouped(rows, ["slope"]).values() for row in own
    ]
    plot = replace(plot, panels=(name,), y_label="gradient error (relative L2)")
    return accuracy.error_chart(by_slope, plot, GRADIENT_TOLERANCES)
