"""Checks a call's tensors, before anything is written."""

import torch
from torch import Tensor, nn

from abnkit.functional.call import LayerCall, Options
from abnkit.functional.naming import describe
from abnkit.ops import Running

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_tensors(call: LayerCall) -> None:
    x, residual, weight, bias, running, options = call[:6]
    owner = options.owner
    _check_float(owner, "the input", x, x)
    # The channels are counted from a tensor, as in BatchNorm, because pruning may slice the tensors
    # without updating `num_features`.
    sized = weight if running.mean is None else running.mean
    expected = getattr(owner, "_expected_channels", None)
    if isinstance(sized, Tensor) and isinstance(owner, nn.Module):
        expected = sized.numel()
    if x.dim() < 2 or x.size(1) == 0 or (expected is not None and x.size(1) != expected):
        raise ValueError(
            f"{describe(owner)}: expected an input of shape (N, {expected or 'C'}, ...), with the "
            f"channels in dimension 1, got {tuple(x.shape)}"
        )
    if residual is not None:
        _check_float(owner, "the residual", residual, x)
        if residual.shape != x.shape:
            raise ValueError(
                f"{describe(owner)}: the residual has shape {tuple(residual.shape)}, but the "
                f"input has {tuple(x.shape)}. To broadcast, pass residual.expand_as(x)"
            )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            _check_per_channel(owner, name, tensor, x)
    _check_running(x, running, options)


def one_value_error(owner: object, got: str) -> ValueError:
    return ValueError(
        f"{describe(owner)}: training needs more than 1 value per channel, got {got}. "
        "Use a larger batch, or call .eval()"
    )


def modified_error(owner: object, saved_output: bool) -> RuntimeError:
    saved = "output" if saved_output else "input"
    return RuntimeError(
        f"{describe(owner)} needs its {saved}, residual and parameters for backward, but one of "
        "them has been modified by an inplace operation. In place of `out = layer(x); out += skip` "
        "write `out = layer(x, residual=skip)`, which adds before the activation, or "
        "`out = layer(x) + skip`. Give any dropout, activation or InPlaceABN that takes these "
        "tensors inplace=False."
    )


def double_backward_error(owner: object, saved_output: bool) -> RuntimeError:
    held, instead = ("its output", "ABN") if saved_output else ("8 bits", "bits=None")
    return RuntimeError(
        f"{describe(owner)} saved {held} in place of its input, so it has no double backward "
        f"(create_graph=True, as in a gradient penalty). Use {instead} for this layer."
    )


def _check_running(x: Tensor, running: Running, options: Options) -> None:
    owner = options.owner
    if running.mean is None or running.var is None:
        if running.mean is not None or running.var is not None or not options.training:
            raise ValueError(
                f"{describe(owner)}: pass both running_mean and running_var, or, in training "
                "only, neither"
            )
        return
    for name, tensor in (("running_mean", running.mean), ("running_var", running.var)):
        _check_per_channel(owner, name, tensor, x)
        if tensor.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"{describe(owner)}: {name} is {tensor.dtype}, in which running statistics "
                "overflow or stop changing. Keep it in float32, whatever the input's dtype"
            )
    if options.training and options.momentum is None and running.batches is None:
        raise ValueError(
            f"{describe(owner)}: momentum=None needs a module's count of batches. "
            "For a cumulative average, pass momentum=1/n on the nth batch"
        )


def _check_per_channel(owner: object, name: str, tensor: Tensor, x: Tensor) -> None:
    _check_float(owner, name, tensor, x)
    if tensor.dim() != 1 or tensor.size(0) != x.size(1):
        raise ValueError(
            f"{describe(owner)}: {name} has shape {tuple(tensor.shape)}, but the input "
            f"{tuple(x.shape)} has {x.size(1)} channels"
        )


def _check_float(owner: object, name: str, tensor: object, x: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{describe(owner)}: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{describe(owner)}: {name} must be float16, bfloat16, float32 or float64, "
            f"got {tensor.dtype}. Convert it with .float()"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{describe(owner)}: {name} is sparse or nested. Pass a dense tensor")
    if tensor.device != x.device:
        raise ValueError(
            f"{describe(owner)}: {name} is on {tensor.device}, but the input is on {x.device}. "
            "Move one of them with .to()"
        )
