"""Compares one layer's gradients with float64, for stock layers and for inverting the output."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from abnkit import ops
from abnkit.functional.kept_channels import keep_limit_for
from abnkit.lab.common.measure import relative_error
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.formulas import per_channel
from abnkit.ops.layout import dense
from abnkit.reports import Row


class Layer(NamedTuple):
    """A layer and its input. The parameters are float32, so only `x`'s dtype causes errors."""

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


def by_stock_layers(layer: Layer, grad: Tensor) -> Gradients:
    x, weight = (tensor.detach().requires_grad_() for tensor in (layer.x, layer.weight))
    with torch.enable_grad():
        y = F.batch_norm(x, None, None, weight, layer.bias, True, eps=layer.eps)
        z = ACTIVATIONS[CODES[layer.activation]].value(y, layer.slope)
    grad_x, grad_weight = torch.autograd.grad(z, (x, weight), grad)
    return Gradients(grad_x, grad_weight)


def by_inverting(layer: Layer, grad: Tensor, keep_limit: float) -> Gradients:
    """Calls the ops of `InPlaceABN` directly, because the layer's limit cannot be changed."""
    x, activation = dense(layer.x), (CODES[layer.activation], layer.slope)
    settings = (ops.Running(), True, 0.0, layer.eps, *activation, keep_limit, None)
    out, *saved = ops.forward(x, None, layer.weight, layer.bias, None, False, *settings)
    grad_x, _, grad_weight, _ = ops.kernels_for(out).backward(
        grad, out, None, *saved, *activation, None, True, (True, False), layer.weight.dtype, None
    )
    slots = saved[-1]
    return Gradients(grad_x, grad_weight, float((slots >= 0).double().mean()))


METHODS: dict[str, Callable[[Layer, Tensor], Gradients]] = {
    "stock": by_stock_layers,
    "invert-all": lambda layer, grad: by_inverting(layer, grad, math.inf),
    "inplace": lambda layer, grad: by_inverting(layer, grad, keep_limit_for(layer.x.dtype)),
}


def gradient_errors(layer: Layer, seed: int) -> Iterator[Row]:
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


def _gradient_away_from_the_kink(layer: Layer, seed: int) -> Tensor:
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
