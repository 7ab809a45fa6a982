"""Measures the gradient error from inverting the output, by bias / weight or layer by layer."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from abnkit.functional.call import absolute_scale
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress, seeded
from abnkit.lab.common.parameters import DTYPES, Range, checked
from abnkit.lab.data import photos
from abnkit.lab.models.building import build_model
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.gradients import Layer, gradient_errors
from abnkit.lab.studies.inversion_report import GradientAccuracy, layers_report, ratios_report
from abnkit.lab.studies.report import StudyReport
from abnkit.lab.workload.arguments import (
    Inputs,
    ModelArgs,
    Shape,
    Weights,
    batch_and_sample,
    model_keywords,
)
from abnkit.lab.workload.description import Workload, takes_batch
from abnkit.memory.step import Step
from abnkit.nn import ABN

_RATIOS = (0.25, 1.0, 4.0, 7.0, 16.0, 23.0, 64.0, 250.0, 1000.0, 4000.0)
_BATCH, _RESOLUTION = 4, 128
_SHAPE = (4, 64, 16, 16)
_SIGNS = {"both": (1.0, -1.0), "positive": (1.0, 1.0), "negative": (-1.0, -1.0)}
_Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm | ABN

# (name, float32 input, weight, bias, eps) -> each dtype's, slope's and method's outcome
_Study = Callable[[str | None, Tensor, Tensor, Tensor, float], Iterator[GradientAccuracy]]


@checked
def run(
    *,
    dtypes: tuple[Literal["float16", "bfloat16", "float32"], ...] = (
        "float16",
        "bfloat16",
        "float32",
    ),
    activation: Literal["leaky_relu", "elu"] = "leaky_relu",
    slopes: Annotated[
        tuple[float, ...] | None,
        Range(1e-12, 1),
        "leaky slopes or ELU alphas (default: 0.2 0.01 1e-5; for a model 0.01; for ELU 1)",
    ] = None,
    ratios: Annotated[tuple[float, ...], Range(1e-3, 10**9), "|bias| / weight"] = _RATIOS,
    biases: Annotated[Literal["both", "positive", "negative"], "their signs"] = "both",
    model: Annotated[
        str | None, "study its layers instead of ratios: a built-in, or package.module:factory"
    ] = None,
    model_args: ModelArgs = (),
    weights: Weights = None,
    classes: Annotated[int | None, Range(1), "the checkpoint's, if not the model's own"] = None,
    images: Annotated[Path | None, "a folder of photographs; if none, three samples"] = None,
    batch: Annotated[int | None, Range(2, 4096), "crops for the model"] = _BATCH,
    resolution: Annotated[int, Range(1, 8192), "of the crops, in pixels"] = _RESOLUTION,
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
    study = partial(_outcomes, dtypes, activation, slopes, seed)
    if model is None:
        x = accuracy.normal_values(_SHAPE, 0.0, 1.0, "float32", seed).to(device)
        bias = x.new_tensor(_SIGNS[biases]).repeat(_SHAPE[1] // 2)
        outcomes: list[GradientAccuracy] = []
        for index, ratio in enumerate(ratios):
            progress(f"bias / weight {ratio:g}", index / len(ratios))
            outcomes += study(None, x, bias.abs() / ratio, bias, accuracy.EPS)
        return ratios_report(activation, outcomes)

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
        outcomes = _layer_by_layer(step, study, progress)
    description = f"{model} with {weights.name}" if weights else f"{model} as built"
    return layers_report(activation, outcomes, description)


def _outcomes(
    dtypes: tuple[str, ...],
    activation: str,
    slopes: tuple[float, ...],
    seed: int,
    name: str | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> Iterator[GradientAccuracy]:
    ratio = float(f"{(bias / weight).abs().nan_to_num(0, torch.inf).max():.6g}")
    for dtype, slope in itertools.product(dtypes, slopes):
        layer = Layer(x.to(DTYPES[dtype]), weight, bias, eps, activation, slope)
        for method, errors in gradient_errors(layer, seed).items():
            tolerance = accuracy.GRADIENT_TOLERANCES[dtype]
            worst = max(errors.weight, errors.x, key=accuracy.severity)
            yield GradientAccuracy(
                name, ratio, dtype, slope, method, *errors, accuracy.classify(worst, tolerance)
            )


def _layer_by_layer(step: Step, study: _Study, progress: Progress) -> list[GradientAccuracy]:
    """Studies each norm alone, on its first input in a float32 pass in training mode."""
    model = step.model.float()
    norms = {name: module for name, module in model.named_modules() if isinstance(module, _Norm)}
    inputs: dict[str, Tensor] = {}

    def record(
        name: str, _: nn.Module, given: tuple[Tensor, ...], named: dict[str, Tensor]
    ) -> None:
        if name not in inputs:
            inputs[name] = [*given, *named.values()][0].clone()

    for name, norm in norms.items():
        norm.register_forward_pre_hook(partial(record, name), with_kwargs=True)
    try:
        with torch.no_grad():
            step.output()
    except Exception as error:
        raise InputError(
            f"the model fails on images of shape {step.shape}: {type(error).__name__}: {error}"
        ) from error
    if not inputs:
        raise InputError("the model ran no BatchNorm or ABN layer, so there is nothing to invert")
    outcomes: list[GradientAccuracy] = []
    for index, (name, given) in enumerate(inputs.items()):
        progress(name, index / len(inputs))
        outcomes += study(name, given, *_parameters(norms[name], given), norms[name].eps)
    return outcomes


def _parameters(norm: _Norm, x: Tensor) -> tuple[Tensor, Tensor]:
    weight = x.new_ones(x.size(1)) if norm.weight is None else norm.weight.detach()
    if isinstance(norm, ABN) and norm.scale == "abs" and norm.affine:
        weight = absolute_scale(weight, norm.eps)
    return weight, torch.zeros_like(weight) if norm.bias is None else norm.bias.detach()
