"""Defines the Python autograd function, which takes the calls that the C++ node does not.

Those are synchronised calls, compiled ones, those under saved-tensor hooks, and all calls on the
reference backend.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit import ops
from abnkit._torch_private import is_wrapper
from abnkit.functional.call import LayerCall, Options
from abnkit.functional.checks import double_backward_error
from abnkit.functional.gradients import Gradients, Part, Saved
from abnkit.functional.kept_channels import KeptChannels
from abnkit.functional.naming import describe
from abnkit.functional.plain import differentiable_gradients, plain_layer
from abnkit.functional.saving import record_versions, residual_to_save, unmodified_tensors
from abnkit.ops import Running
from abnkit.sync.errors import ExchangeError
from abnkit.sync.processes import Exchange


class Plan(NamedTuple):
    """Says what a call saves and overwrites, and with which ranks it shares its statistics."""

    # If this is given, the call saves these channels and its output. Otherwise it saves its input.
    keep: KeptChannels | None = None
    overwrite: bool = False
    bits: int = 0  # see `bits_to_save`
    moments: Tensor | None = None  # the statistics of the batch over all ranks and replicas
    exchange: Exchange | None = None  # adds up backward's sums over the ranks


def apply_node(calls: Sequence[LayerCall], plans: Sequence[Plan]) -> tuple[Tensor, ...]:
    """Runs one call, or one for each replica, and returns their outputs."""
    settings: list[Any] = []
    tensors: list[Tensor | None] = []
    for number, call in enumerate(calls):
        settings.append((call.running, call.options, plans[number]))
        tensors.extend(call[:4])
    outs: tuple[Tensor, ...] = ActivatedBatchNorm.apply(settings, *tensors)
    if torch.compiler.is_compiling():
        return outs[:1]
    record_versions(outs[0], _large_saved_tensors(calls, plans, outs))
    return outs


class ActivatedBatchNorm(torch.autograd.Function):
    """Makes one node for all replicas, so that backward never waits for another thread.

    Autograd runs all CPU nodes on one thread, so nodes that waited for each other would hang.
    `tensors` holds each call's x, residual, weight and bias.
    """

    @staticmethod
    def forward(
        ctx: Any, settings: Sequence[tuple[Running, Options, Plan]], *tensors: Any
    ) -> tuple[Tensor, ...]:
        outs, overwritten, forecasts = [], [], []
        saved: list[Any] = []
        for number, (running, options, plan) in enumerate(settings):
            out, own = _forward(tensors[4 * number : 4 * number + 4], running, options, plan)
            outs.append(out)
            saved.extend(own)
            if plan.overwrite:
                overwritten.append(out)
            if plan.keep is not None and plan.keep.forecast is not None:
                forecasts.append(plan.keep.forecast)
        _, ctx.options, plan = settings[0]
        ctx.save_for_backward(*saved)
        if torch.compiler.is_compiling():
            # The compiler can only learn a data-dependent size from a result.
            kept = out.new_empty(0) if own.kept is None else own.kept
            ctx.mark_non_differentiable(kept)
            return out, kept
        if overwritten:
            ctx.mark_dirty(*overwritten)
        ctx.inverts, ctx.exchange, ctx.forecasts = plan.keep is not None, plan.exchange, forecasts
        if len(outs) > 1:  # synced.py gives the replicas' tables to the engine.
            ctx.tables = [Saved(*each).table for each in _split(saved, len(outs))]
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        if torch.compiler.is_compiling():
            return None, *Saved(*ctx.saved_tensors).gradients(grads[0], ctx.options, wanted)
        saved, options = unmodified_tensors(ctx, ctx.inverts), ctx.options
        for forecast in ctx.forecasts:
            forecast.end_step(grads)
        if len(grads) > 1:
            pairs = zip(grads, _split(saved, len(grads)), strict=True)
            parts = [Part(grad, Saved(*each), options) for grad, each in pairs]
            return None, *joined_backward(parts, _split(wanted, len(grads)), ctx.exchange)
        part = Part(grads[0], Saved(*saved), options)
        if ctx.exchange is not None:
            return None, *joined_backward([part], [wanted], ctx.exchange)
        return None, *local_backward(part, wanted, ctx.inverts)


def _forward(
    tensors: Sequence[Any], running: Running, options: Options, plan: Plan
) -> tuple[Tensor, Saved]:
    (x, residual, weight, bias), keep = tensors, plan.keep
    out, table, kept, slots = ops.forward(
        x,
        residual=residual,
        weight=weight,
        bias=bias,
        moments=plan.moments,
        overwrite=plan.overwrite,
        running=running,
        training=options.training,
        momentum=options.momentum,
        eps=options.eps,
        activation=options.activation,
        param=options.param,
        keep_limit=None if keep is None else keep.limit,
        capacity=None if keep is None else keep.capacity,
        bits=plan.bits,
    )
    if keep is not None:
        if keep.forecast is not None:
            keep.forecast.record(slots)
        return out, Saved(out, residual, weight, bias, table, kept, slots)
    read = residual_to_save(residual, options, plan.bits)
    return out, Saved(x, read, weight, bias, table, kept if plan.bits else None)


def _large_saved_tensors(
    calls: Sequence[LayerCall], plans: Sequence[Plan], outs: Sequence[Tensor]
) -> Iterator[Tensor | None]:
    for call, plan, out in zip(calls, plans, outs, strict=True):
        yield call.x if plan.keep is None else out
        yield None if plan.bits else call.residual


def local_backward(part: Part, wanted: tuple[bool, ...], inverts: bool) -> Gradients:
    """Returns the gradients of x, residual, weight and bias, for a call that is not synced."""
    grad, saved, options = part
    if not torch.is_grad_enabled():
        return saved.gradients(grad, options, wanted)
    if inverts or saved.is_coded:
        raise double_backward_error(options.owner, inverts)
    if saved.is_packed:
        grad, saved, options = saved.past_activation(grad, options)

    def layer(x: Tensor, residual: Any, weight: Any, bias: Any) -> Tensor:
        return plain_layer(LayerCall(x, residual, weight, bias, Running(), options), saved.table)

    return differentiable_gradients(layer, grad, saved[:4], [*saved.table[2:]], wanted)


def joined_backward(
    parts: Sequence[Part], wanted: Sequence[tuple[bool, ...]], exchange: Exchange | None
) -> tuple[Tensor | None, ...]:
    """Returns those four gradients for each part. Weight's and bias's cover that part alone."""
    owner = parts[0].options.owner
    if torch.is_grad_enabled() or is_wrapper(parts[0].grad):
        raise RuntimeError(
            f"{describe(owner)} shares its statistics with other ranks or replicas, so it has no "
            "double backward (create_graph=True, as in a gradient penalty) and no vectorized "
            "Jacobian. Use ABN for this layer."
        )
    # Even a part that wants no gradient for its input adds to the gradients of the others.
    local = [saved.sums(grad, options) for grad, saved, options in parts]
    total = sum((sums.to(local[0].device) for sums in local[1:]), local[0])
    if exchange is not None:
        with naming_failures(owner):
            total = exchange.backward(total)
    return tuple(
        gradient
        for (grad, saved, options), own, wants in zip(parts, local, wanted, strict=True)
        for gradient in saved.gradients_from_sums(grad, options, wants, own, total)
    )


@contextmanager
def naming_failures(owner: object) -> Iterator[None]:
    """Puts the layer's name in front of the message of an `ExchangeError`."""
    try:
        yield
    except ExchangeError as error:
        raise RuntimeError(f"{describe(owner)} {error}") from error.__cause__


def _split(items: Sequence[Any], parts: int) -> list[Any]:
    size = len(items) // parts
    return [items[start : start + size] for start in range(0, len(items), size)]
