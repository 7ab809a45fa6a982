"""Computes the layer with ordinary PyTorch operations, where a custom op will not do.

Export, tracing, `torch.func`, forward-mode differentiation and double backward need that.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abnkit.functional.call import LayerCall
from abnkit.ops import formulas
from abnkit.ops.activations import ACTIVATIONS


def plain_layer(call: LayerCall, table: Tensor | None = None) -> Tensor:
    """Computes the layer. In eval, an earlier forward's `table` replaces the running statistics."""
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
    layer: Callable[..., Tensor],
    grad: Tensor,
    inputs: Sequence[Tensor | None],
    used_values: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Runs `layer(*inputs)` again, and returns gradients that can be differentiated.

    The `inputs` are x, the residual, and then the parameters. Those may have changed since
    forward, so their `used_values` take their place.
    """
    # One input may have been computed from another. Differentiating with respect to views of them
    # still gives the partial derivatives.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    parameters = (
        None if tensor is None or used is None else used + (tensor - tensor.detach())
        for tensor, used in zip(aliases[2:], used_values, strict=True)
    )
    out = layer(*aliases[:2], *parameters)
    pairs = list(zip(aliases, wanted, strict=True))
    targets = [alias for alias, is_wanted in pairs if is_wanted and alias is not None]
    found = iter(torch.autograd.grad(out, targets, grad, create_graph=True) if targets else ())
    # A residual is not saved where its gradient is the output's.
    return tuple(
        (grad if alias is None else next(found)) if is_wanted else None
        for alias, is_wanted in pairs
    )
