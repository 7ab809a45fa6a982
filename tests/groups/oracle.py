"""Compares a layer with float64 `F.group_norm` and the activation."""

import torch
import torch.nn.functional as F

from tests.oracle import KINKS, TOLERANCES, activate, assert_close, exact


def randomised(layer):
    """Gives the layer weights of both signs and one of 0, and biases that are not 0."""
    if layer.weight is not None:
        with torch.no_grad():
            layer.weight.copy_(torch.rand(len(layer.weight), device="cpu") + 0.5)[::3] *= -1
            layer.weight[1:2] = 0
            layer.bias.copy_(torch.rand(len(layer.bias), device="cpu") - 0.5)
    return layer


def stock(layer, x, residual=None, weight=None, bias=None):
    """Returns the activation's output and its input."""
    groups = getattr(layer, "num_groups", x.size(1))
    y = F.group_norm(x.contiguous(), groups, weight, bias, layer.eps)
    y = y if residual is None else y + residual
    return activate(y, layer.activation, layer.activation_param), y


def check_layer(layer, x, residual=None, *, call=None, grad=lambda grad: grad):
    """Runs forward and backward, compares every result with float64, and returns the output."""
    given = {"x": x, "residual": residual}
    inputs = {k: v.detach().requires_grad_() for k, v in given.items() if v is not None}
    out = (layer if call is None else call)(*inputs.values())
    inputs |= dict(layer.named_parameters())
    exacts = {name: exact(tensor).requires_grad_() for name, tensor in inputs.items()}
    truth, y = stock(layer, **exacts)

    cotangent = torch.randn(x.shape, device="cpu")
    for kink in KINKS.get(layer.activation, []):  # right beside one, either slope would do
        cotangent *= (y - kink).abs() > 1e-4
    cotangent = grad(torch.empty_like(out).copy_(cotangent).detach())
    untouched = cotangent.clone()
    found = torch.autograd.grad(out, list(inputs.values()), cotangent)
    truths = torch.autograd.grad(truth, list(exacts.values()), exact(cotangent))

    output_tolerance, gradient_tolerance = TOLERANCES[x.dtype]
    assert out.dtype == x.dtype and torch.equal(cotangent, untouched)
    assert_close(out, truth, output_tolerance, "output")
    for (name, tensor), value, expected in zip(inputs.items(), found, truths, strict=True):
        tolerance = max(gradient_tolerance, TOLERANCES[tensor.dtype][1])
        assert_close(value, expected, tolerance, f"gradient of {name}")
    return out
