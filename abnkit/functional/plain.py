"""The layer as ordinary PyTorch operations, for what a custom op cannot serve.

That is export and tracing, `torch.func`, forward-mode differentiation, and double backward.
"""

import torch
from torch import Tensor

from abnkit.functional.call import LayerCall, Options
from abnkit.ops import Running, formulas
from abnkit.ops.activations import ACTIVATIONS


def plain_layer(call: LayerCall, table: Tensor | None = None) -> Tensor:
    """In eval, the `table` of an earlier forward stands in for the running statistics."""
    x, residual, weight, bias, running, options = call[:6]
    if options.training:
        moments = formulas.moments(x)
        mean, inv_std = formulas.batch_statistics(moments, options.eps)
        if running.mean is not None and running.var is not None:
            formulas.update_running(
                moments, running.mean, running.var, *running[2:], options.momentum
            )
    elif table is not None:
        mean, inv_std = table[:2]
    else:
        assert running.mean is not None and running.var is not None
        dtype = torch.promote_types(running.var.dtype, x.dtype)
        mean, inv_std = running.mean.to(dtype), torch.rsqrt(running.var.to(dtype) + options.eps)
    y = formulas.pre_activation(x, residual, mean, inv_std, weight, bias)
    return ACTIVATIONS[options.activation].value(y, options.param).to(x.dtype)


def differentiable_gradients(
    grad: Tensor,
    inputs: tuple[Tensor | None, ...],
    table: Tensor,
    wanted: tuple[bool, ...],
    options: Options,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, residual, weight and bias, with a graph of their own."""
    # Aliases keep the derivatives partial where one input was computed from another.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    x, residual, weight, bias = aliases
    assert x is not None
    # The values are forward's, whatever has happened to the parameters since.
    weight, bias = (
        None if tensor is None else row + (tensor - tensor.detach())
        for tensor, row in zip((weight, bias), table[2:], strict=True)
    )
    out = plain_layer(LayerCall(x, residual, weight, bias, Running(), options), table)
    pairs = list(zip(aliases, wanted, strict=True))
    targets = [alias for alias, is_wanted in pairs if is_wanted and alias is not None]
    found = iter(torch.autograd.grad(out, targets, grad, create_graph=True) if targets else ())
    # A residual is not saved where its gradient is the output's.
    return tuple(
        (grad if alias is None else next(found)) if is_wanted else None
        for alias, is_wanted in pairs
    )
