"""The Python side of the C++ autograd node in kernels/node, which takes the ordinary calls.

Those are eager and local, on plain tensors, and under no saved-tensor hooks but those of a
converted model. It saves what the node in autograd.py saves, and runs the same ops.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from abnkit import _torch_private as private
from abnkit.functional.autograd import local_backward
from abnkit.functional.call import LayerCall, Options, absolute_scale, needs_gradient
from abnkit.functional.checks import FLOAT_DTYPES, modified_error
from abnkit.functional.gradients import Gradients, Part, Saved, after_writes
from abnkit.functional.kept_channels import plan_kept_channels
from abnkit.functional.overwriting import is_overwritable
from abnkit.functional.saved_form import bits_to_save, residual_to_save
from abnkit.functional.subclasses import PLAIN_TYPES
from abnkit.ops.backends import chosen
from abnkit.ops.node import PYTHON_OPS
from abnkit.ops.recording import recording
from abnkit.remat.recipes import Output, Private
from abnkit.remat.scope import Scope, unpack
from abnkit.remat.storages import before_write
from abnkit.remat.tape_scope import TapeScope

_KEY = "abnkit"  # in the node's metadata


def run_if_ordinary(call: LayerCall, skipped: Tensor | None) -> Tensor | None:
    """None, with nothing written, for any other call. For eager code under `unguarded`."""
    x, residual, weight, bias, (mean, var, batches, _), options, invert, inplace = call
    owner, training, momentum, eps, activation, param, absolute, _ = options
    if type(x) is not Tensor or not private.is_ordinary_eager(recording.is_on):
        return None
    if not PLAIN_TYPES.issuperset(map(type, (residual, weight, bias, mean, var, batches))):
        return None
    if private.count_function_modes() and not private.only_sets_device(private.function_modes()):
        return None
    backend, hooks = chosen.get(x.device), private.saved_tensor_hooks()
    if backend is None or backend.node is None:
        return None
    is_private, invert = inplace and not invert, invert and options.invertible
    scope = None if hooks is None else hooks[0]
    if recording.is_on:
        if (
            invert
            or type(scope) is not TapeScope
            or not (scope.takes_node() and needs_gradient(call))
        ):
            return None
    elif scope is not None and (type(scope) is not Scope or not scope.is_plain or invert):
        return None
    if absolute and weight is not None:
        if not weight.is_floating_point():
            return None
        weight = absolute_scale(weight, eps)

    differentiable = (invert or scope is not None) and needs_gradient(call)
    limit, capacity, forecast, overwrite = None, None, None, False
    if invert:
        if not _is_strided_float(x) or (residual is not None and not _is_strided_float(residual)):
            return None
        if differentiable:
            if (keep := plan_kept_channels(call)) is None:
                return None
            limit, capacity, forecast = keep
        if overwrite := inplace and is_overwritable(x, residual):
            before_write(x)
    bits, read = 0, residual
    if not invert:
        may_pack = (backend.saves_sides and residual is not None) or (scope and scope.bits)
        if may_pack and _is_strided_float(x) and needs_gradient(call):
            bits = bits_to_save(call, scope, backend)
        if residual is not None:
            read = residual_to_save(residual, options, bits)
    arguments = (
        *(x, residual, weight, bias, mean, var, batches, skipped),
        *(training, momentum, eps, activation, param, limit, capacity, overwrite),
        *(bits, read is not None),
    )
    if type(scope) is TapeScope:
        out, output = scope.run_node(backend.node, arguments, backend.kernels.rebuild, is_private)
    elif scope is not None and differentiable:
        out, output = _run_in_scope(backend, arguments, options, scope, is_private)
    else:
        (out, _, slots, *_), output = backend.node(*arguments, False), None
    node: Any = None if out is None else out.grad_fn
    if node is not None:
        # Weakly, since the collector cannot see a cycle through this node.
        named = owner if type(owner) is str else weakref.ref(owner)
        node.metadata[_KEY] = named, type(owner), options[1:], invert, output
        if forecast is not None:
            forecast.record(slots)
            node.register_prehook(forecast.end_step)
    return out


def _run_in_scope(
    backend: Any, arguments: tuple[Any, ...], options: Options, scope: Scope, is_private: bool
) -> tuple[Tensor | None, Output]:
    """Leaves the recipe for the output. An input that no other code has seen needs no hooks."""
    is_coded, saves_residual = arguments[-2] == 8, arguments[-1]
    x, residual = inputs = None if is_coded else arguments[0], arguments[1]
    if residual is not None or not (is_private or is_coded):
        output = Output(None, scope.span, saves_residual or not is_coded)
        saved = x, residual if saves_residual else None
        sources = scope.expect(output, inputs, saved, x if is_private else None)
        try:
            out, table, _, witness, codes, scales = backend.node(*arguments, True)
        finally:
            scope.expect_nothing()
    else:
        output = Output(None, scope.span, False)
        sources, inputs = [None if x is None else Private(x), None], (None, None)
        private.pop_hooks()
        try:
            out, table, _, witness, codes, scales = backend.node(*arguments, True)
        finally:
            private.push_hooks(scope, unpack)
    if out is None:
        return None, output
    op, settings = backend.kernels.rebuild, [table, options.activation, options.param]
    if is_coded:
        op, settings = backend.kernels.unpack, [table, scales, *settings[1:], out.dtype]
        sources[0] = Private(codes)
    scope.describe(output, out, lambda *given: op(*given, *settings), sources, inputs, witness)
    return out, output


def _is_strided_float(x: Tensor) -> bool:
    return x.dtype in FLOAT_DTYPES and x.layout is torch.strided and not x.is_nested and x.ndim > 1


def _running_call() -> tuple[Options, bool, Output | None]:
    """Of the node whose backward is running: its options, whether it inverts, and its output."""
    named, kind, settings, inverts, output = private.running_node().metadata[_KEY]
    owner = named if type(named) is str else named()
    return Options(kind.__name__ if owner is None else owner, *settings), inverts, output


def _backward_in_python(grad: Tensor, *arguments: Any) -> Gradients:
    (options, inverts, output), (*saved, wanted) = _running_call(), arguments
    part = after_writes(Part(grad, Saved(*saved), options), output, inverts)
    return local_backward(part, tuple(wanted), inverts)


def _raise_modified() -> None:
    options, inverts, _ = _running_call()
    raise modified_error(options.owner, inverts)


# The node asks for these under this key, on any device.
PYTHON_OPS.impl("backward_in_python", _backward_in_python, "CPU")
PYTHON_OPS.impl("raise_modified", _raise_modified, "CPU")
