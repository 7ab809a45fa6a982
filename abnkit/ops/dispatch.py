"""Sends each call to its device's backend, directly or through the traceable `abnkit::` ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit._torch_private import in_backward, in_function_transform, is_exporting
from abnkit.ops import fake
from abnkit.ops.backends import Kernels, backend_for
from abnkit.ops.schemas import PURE_FORWARD, SCHEMAS, define_traceable_ops


class Running(NamedTuple):
    """A layer's running statistics and their counters, as `forward` in schemas.py takes them."""

    mean: Tensor | None = None
    var: Tensor | None = None
    batches: Tensor | None = None
    skipped: Tensor | None = None


class Uncounted(Running):
    """Statistics that a checkpoint's recomputation must update, because forward did not."""


def is_concrete(x: Tensor) -> bool:
    """Returns whether `x` is an ordinary tensor in eager mode, and no fake tensor or subclass."""
    return not torch.compiler.is_compiling() and type(x) in (Tensor, torch.nn.Parameter)


def plain_ops_needed() -> bool:
    """Returns whether export, `jit.trace` or `torch.func` is active, which take no custom op."""
    if is_exporting() or in_function_transform():
        return True
    return not torch.compiler.is_compiling() and bool(torch.jit.is_tracing())  # type: ignore[attr-defined]


def kernels_for(x: Tensor) -> Kernels:
    if not is_concrete(x):
        return _TRACEABLE
    # Skipping the traceable op saves a trip through the dispatcher and back into Python.
    return _META if x.is_meta else backend_for(x.device).kernels


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
    overwrite: bool,
    running: Running,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: int,
    param: float,
    keep_limit: float | None,
    capacity: int | None,
    bits: int = 0,
) -> tuple[Any, ...]:
    """Returns out, table, kept and slots, as in schemas.py. It overwrites only a concrete `x`."""
    operands = (x, residual, weight, bias, moments)
    settings = (momentum, eps, activation, param, keep_limit, capacity, bits)
    if is_concrete(x):
        running = counted_once(running, training)
        out = x if overwrite else torch.empty_like(x)
        return out, *kernels_for(x).forward(*operands, out, *running, training, *settings)
    out, table, kept, slots, *updated = torch.ops.abnkit.pure_forward(
        *operands, *running, training, *settings
    )
    for old, new in zip(running, updated, strict=True):
        if old is not None and training:
            old.copy_(new)
    return out, table, kept, slots


def counted_once(running: Running, training: bool) -> Running:
    """Returns no statistics while a checkpoint recomputes, since they have seen this batch."""
    return Running() if training and in_backward() and type(running) is Running else running


def _pure_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    residual, weight, bias, moments = arguments[:4]
    running, training, settings = Running(*arguments[4:8]), arguments[8], arguments[9:]
    if training:
        running = Running(*(None if tensor is None else tensor.clone() for tensor in running))
    # This cannot call `forward`, which would send a tensor subclass back here.
    out, counted = torch.empty_like(x), counted_once(running, training)
    kernel = backend_for(x.device).kernels.forward
    results = out, *kernel(x, residual, weight, bias, moments, out, *counted, training, *settings)
    return *results, *(new if training and new is not None else x.new_empty(0) for new in running)


def _on_backend(name: str) -> Callable[..., Any]:
    return lambda first, *rest: getattr(backend_for(first.device).kernels, name)(first, *rest)


_META = Kernels.of_module(fake)
_TRACEABLE = Kernels(*define_traceable_ops(SCHEMAS, map(_on_backend, SCHEMAS), _META))
define_traceable_ops({"pure_forward": PURE_FORWARD}, [_pure_forward], [fake.pure_forward])
