"""Hands ordinary calls to the C++ autograd node in kernels/node.

A call is ordinary if it is eager, not synchronised, on plain tensors, and under no saved-tensor
hooks. The node saves the same tensors and runs the same ops as the function in autograd.py. In a
converted model or under `recompute`, the engine takes the call instead.
"""

from typing import Any

import torch
from torch import Tensor

from abnkit import _torch_private as private
from abnkit.functional.autograd import local_backward
from abnkit.functional.call import LayerCall, Options, absolute_scale, needs_gradient
from abnkit.functional.checks import FLOAT_DTYPES, modified_error
from abnkit.functional.gradients import Gradients, Part, Saved
from abnkit.functional.kept_channels import plan_kept_channels
from abnkit.functional.naming import WeakOwner
from abnkit.functional.saving import bits_to_save, is_overwritable, residual_to_save
from abnkit.functional.subclasses import PLAIN_TYPES
from abnkit.functional.taped import run_on_tape
from abnkit.ops.backends import chosen
from abnkit.ops.node import PYTHON_OPS
from abnkit.remat import engine

_KEY = "abnkit"  # in the node's metadata


def run_if_ordinary(call: LayerCall, skipped: Tensor | None) -> Tensor | None:
    """Runs an ordinary eager call. For any other, it writes nothing and returns None."""
    if engine.current_tape() is not None and (out := run_on_tape(call, skipped)) is not None:
        return out
    x, residual, weight, bias, (mean, var, batches, _), options, invert, inplace, _ = call
    owner, training, momentum, eps, activation, param, absolute = options
    if type(x) is not Tensor or not private.is_ordinary_eager() or private.saved_tensor_hooks():
        return None
    if not PLAIN_TYPES.issuperset(map(type, (residual, weight, bias, mean, var, batches))):
        return None
    if private.count_function_modes() and not private.only_sets_device(private.function_modes()):
        return None
    backend = chosen.get(x.device)
    if backend is None or backend.node is None:
        return None
    if absolute and weight is not None:
        if not weight.is_floating_point():
            return None
        weight = absolute_scale(weight, eps)

    limit, capacity, forecast, overwrite, bits, read = None, None, None, False, 0, residual
    if invert := invert and options.invertible:
        if not _is_strided_float(x) or (residual is not None and not _is_strided_float(residual)):
            return None
        if needs_gradient(call):
            if (keep := plan_kept_channels(call)) is None:
                return None
            limit, capacity, forecast = keep
        overwrite = inplace and is_overwritable(x, residual)
    elif residual is not None:
        if backend.saves_sides and _is_strided_float(x) and needs_gradient(call):
            bits = bits_to_save(call, backend)
        read = residual_to_save(residual, options, bits)
    out, slots = backend.node(
        *(x, residual, weight, bias, mean, var, batches, skipped),
        *(training, momentum, eps, activation, param, limit, capacity, overwrite),
        *(bits, read is not None),
    )
    node: Any = None if out is None else out.grad_fn
    if node is not None:
        node.metadata[_KEY] = WeakOwner(owner), options[1:], invert
        if forecast is not None:
            forecast.record(slots)
            node.register_prehook(forecast.end_step)
    return out  # type: ignore[no-any-return]


def _is_strided_float(x: Tensor) -> bool:
    return x.dtype in FLOAT_DTYPES and x.layout is torch.strided and not x.is_nested and x.ndim > 1


def _running_call() -> tuple[Options, bool]:
    """Returns the options of the node whose backward is running, and whether it inverts."""
    owner, settings, inverts = private.running_node().metadata[_KEY]
    return Options(owner.get(), *settings), inverts


def _backward_in_python(grad: Tensor, *arguments: Any) -> Gradients:
    (options, inverts), (*saved, wanted) = _running_call(), arguments
    return local_backward(Part(grad, Saved(*saved), options), tuple(wanted), inverts)


def _raise_modified() -> None:
    options, inverts = _running_call()
    raise modified_error(options.owner, inverts)


# The node calls these with the CPU's dispatch key, whatever the device.
PYTHON_OPS.impl("backward_in_python", _backward_in_python, "CPU")
PYTHON_OPS.impl("raise_modified", _raise_modified, "CPU")
