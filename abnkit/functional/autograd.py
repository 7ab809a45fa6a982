"""The autograd function for any call of a layer, and its form for several replicas at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit import ops
from abnkit._torch_private import is_wrapper, saved_tensor_hooks
from abnkit.functional.call import LayerCall, Options
from abnkit.functional.checks import double_backward_error, modified_error
from abnkit.functional.gradients import Gradients, Part, Saved
from abnkit.functional.kept_channels import KeptChannels
from abnkit.functional.naming import describe
from abnkit.functional.plain import differentiable_gradients
from abnkit.functional.saved_form import residual_to_save
from abnkit.functional.version_check import VersionCheck
from abnkit.ops import Running
from abnkit.ops.dispatch import is_concrete
from abnkit.sync.errors import ExchangeError
from abnkit.sync.processes import Exchange


class Plan(NamedTuple):
    """How a call is run."""

    keep: KeptChannels | None = None  # if given, it saves those and its output, else its input
    overwrite: bool = False
    bits: int = 0  # see saved_form.py
    moments: Tensor | None = None  # of the joined batch
    exchange: Exchange | None = None  # which joins the sums in backward


class _Forward(NamedTuple):
    out: Tensor
    saved: Saved


def apply_node(call: LayerCall, plan: Plan) -> Tensor:
    out: Tensor = ActivatedBatchNorm.apply(*call[:4], call.running, call.options, plan)
    if torch.compiler.is_compiling():
        return out[0]
    _add_version_checks([call], [plan], [out])
    return out


def apply_replicated_node(calls: Sequence[LayerCall], plans: Sequence[Plan]) -> tuple[Tensor, ...]:
    tensors = [tensor for call in calls for tensor in call[:4]]
    outs: tuple[Tensor, ...] = ReplicatedBatchNorm.apply(calls, plans, *tensors)
    _add_version_checks(calls, plans, outs)
    return outs


class ActivatedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        options: Options,
        plan: Plan,
    ) -> Any:
        result = _forward(LayerCall(x, residual, weight, bias, running, options), plan)
        if plan.overwrite:
            ctx.mark_dirty(x)
        ctx.options = options
        ctx.save_for_backward(*result.saved)
        if not torch.compiler.is_compiling():
            _remember(ctx, [plan])
            return result.out
        # The compiler can only learn a data-dependent size from a result.
        kept = result.saved.kept
        kept = x.new_empty(0) if kept is None else kept
        ctx.mark_non_differentiable(kept)
        return result.out, kept

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:4]
        if torch.compiler.is_compiling():
            return *Saved(*ctx.saved_tensors).gradients(grad, ctx.options, wanted), None, None, None
        parts = _parts(ctx, [grad])
        if ctx.exchange is not None:
            return *joined_backward(parts, [wanted], ctx.exchange), None, None, None
        return *local_backward(parts[0], wanted, ctx.inverts), None, None, None


def local_backward(part: Part, wanted: tuple[bool, ...], inverts: bool) -> Gradients:
    grad, saved, options = part
    if not torch.is_grad_enabled():
        return saved.gradients(grad, options, wanted)
    if inverts or saved.is_coded:
        raise double_backward_error(options.owner, inverts)
    if saved.is_packed:
        grad, saved, options = saved.past_activation(grad, options)
    return differentiable_gradients(grad, saved[:4], saved.table, wanted, options)


class ReplicatedBatchNorm(torch.autograd.Function):
    """Every replica's call as one node, so that backward has no other thread to wait for.

    Autograd runs all CPU nodes on one thread, where a barrier between them would never fill.
    `tensors` repeats each call's first four fields, for autograd to see.
    """

    @staticmethod
    def forward(
        ctx: Any, calls: Sequence[LayerCall], plans: Sequence[Plan], *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        results = [*map(_forward, calls, plans)]
        ctx.mark_dirty(*(call.x for call, plan in zip(calls, plans, strict=True) if plan.overwrite))
        ctx.options = calls[0].options
        ctx.save_for_backward(*(tensor for result in results for tensor in result.saved))
        _remember(ctx, plans)
        ctx.tables = [result.saved.table for result in results]
        return tuple(result.out for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = _split(ctx.needs_input_grad[2:], len(grads))
        return None, None, *joined_backward(_parts(ctx, grads), wanted, ctx.exchange)


def _forward(call: LayerCall, plan: Plan) -> _Forward:
    (x, residual, weight, bias, running, options), keep = call[:6], plan.keep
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
        return _Forward(out, Saved(out, residual, weight, bias, table, kept, slots))
    read = residual_to_save(residual, options, plan.bits)
    return _Forward(out, Saved(x, read, weight, bias, table, kept if plan.bits else None))


def _remember(ctx: Any, plans: Sequence[Plan]) -> None:
    ctx.inverts, ctx.exchange = plans[0].keep is not None, plans[0].exchange
    ctx.forecasts = [plan.keep.forecast for plan in plans if plan.keep and plan.keep.forecast]


def _add_version_checks(
    calls: Sequence[LayerCall], plans: Sequence[Plan], outs: Sequence[Tensor]
) -> None:
    """Stands in for autograd's check of one node's saved tensors, where hooks turn that off."""
    node = outs[0].grad_fn
    if node is None or not is_concrete(outs[0]) or saved_tensor_hooks() is None:
        return
    node.version_checks = [  # type: ignore[attr-defined]
        VersionCheck(tensor)
        for call, plan, out in zip(calls, plans, outs, strict=True)
        for tensor in (call.x if plan.keep is None else out, None if plan.bits else call.residual)
        if tensor is not None and is_concrete(tensor)
    ]


def joined_backward(
    parts: Sequence[Part], wanted: Sequence[tuple[bool, ...]], exchange: Exchange | None
) -> tuple[Tensor | None, ...]:
    """The gradients of each part's x, residual, weight and bias. The last two stay its own."""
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
    try:
        yield
    except ExchangeError as error:
        raise RuntimeError(f"{describe(owner)} {error}") from error.__cause__


def _split(items: tuple[Any, ...], parts: int) -> list[tuple[Any, ...]]:
    size = len(items) // parts
    return [items[start : start + size] for start in range(0, len(items), size)]


def _parts(ctx: Any, grads: Sequence[Tensor]) -> list[Part]:
    if any(check.modified() for check in getattr(ctx, "version_checks", ())):
        raise modified_error(ctx.options.owner, ctx.inverts)
    try:
        tensors = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise modified_error(ctx.options.owner, ctx.inverts) from error
    for forecast in ctx.forecasts:
        forecast.end_step(grads)
    return [
        Part(grad, Saved(*saved), ctx.options)
        for grad, saved in zip(grads, _split(tensors, len(grads)), strict=True)
    ]
