"""The autograd function behind every layer, and its form for several replicas at once."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abnkit._torch_private import is_wrapper
from abnkit.functional.checks import modified_error
from abnkit.functional.gradients import Call, Result, Saved, budgets_of, run_forward
from abnkit.functional.kept_channels import Keep
from abnkit.functional.naming import describe
from abnkit.functional.options import Options
from abnkit.functional.plain import differentiable_gradients
from abnkit.ops import Running
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.remat.recipes import Output
from abnkit.remat.scope import Scope
from abnkit.sync.errors import ExchangeError
from abnkit.sync.processes import Exchange

_Part = tuple[Tensor, Saved, Options]  # one device's gradient, and what its backward needs


class ActivatedBatchNorm(torch.autograd.Function):
    """A `Call`. Across processes it takes the joined `moments` and their `exchange` too."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running,
        options: Options,
        keep: Keep | None,
        overwrite: bool,
        scope: Scope | None,
        moments: Tensor | None,
        exchange: Exchange | None,
    ) -> Any:
        call = Call(x, residual, weight, bias, running, options, keep, overwrite, scope)
        out, kept, saved, _ = result = run_forward(call, moments)
        if overwrite:
            ctx.mark_dirty(x)
        ctx.options, ctx.inverts, ctx.exchange = options, keep is not None, exchange
        ctx.save_for_backward(*saved)
        if torch.compiler.is_compiling():
            # The compiler can only learn a data-dependent size from a result.
            ctx.mark_non_differentiable(kept)
            return out, kept
        ctx.budgets, ctx.outputs = budgets_of([call]), _outputs_of([result])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        options: Options = ctx.options
        wanted = ctx.needs_input_grad[:4]
        if torch.compiler.is_compiling():
            gradients = Saved(*ctx.saved_tensors).gradients(grad, options, wanted)
            return (*gradients, None, None, None, None, None, None, None)
        [(grad, saved, options)] = parts = _parts(ctx, [grad])
        if ctx.exchange is not None:
            gradients = _joined_backward(parts, [wanted], ctx.exchange)
        elif not torch.is_grad_enabled():
            gradients = saved.gradients(grad, options, wanted)
        elif ctx.inverts or saved.is_packed:
            held, cure = ("its output", "ABN") if ctx.inverts else ("8 bits", "bits=None")
            raise RuntimeError(
                f"{describe(options.owner)} saved {held} in place of its input, so it has no "
                f"double backward (create_graph=True, as in a gradient penalty). Use {cure} "
                "for this layer."
            )
        else:
            gradients = differentiable_gradients(grad, saved[:4], saved.table, wanted, options)
        return (*gradients, None, None, None, None, None, None, None)


class ReplicatedBatchNorm(torch.autograd.Function):
    """Every replica's `Call` as one node, so that backward has no other thread to wait for.

    Autograd runs all CPU nodes on one thread, where a barrier between them would never fill.
    `tensors` repeats each call's first four fields, for autograd to see.
    """

    @staticmethod
    def forward(
        ctx: Any,
        calls: Sequence[Call],
        moments: Tensor,
        exchange: Exchange | None,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        results = [run_forward(call, moments.to(call.x.device)) for call in calls]
        ctx.mark_dirty(*(call.x for call in calls if call.overwrite))
        ctx.options, ctx.exchange = calls[0].options, exchange
        ctx.inverts, ctx.budgets = calls[0].keep is not None, budgets_of(calls)
        ctx.outputs = _outputs_of(results)
        ctx.save_for_backward(*(tensor for result in results for tensor in result.saved))
        return tuple(result.out for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = _split(ctx.needs_input_grad[3:], len(grads))
        return None, None, None, *_joined_backward(_parts(ctx, grads), wanted, ctx.exchange)


def _joined_backward(
    parts: Sequence[_Part], wanted: Sequence[tuple[bool, ...]], exchange: Exchange | None
) -> tuple[Tensor | None, ...]:
    """The gradients of each part's x, residual, weight and bias. The last two stay its own."""
    owner = parts[0][2].owner
    if torch.is_grad_enabled() or is_wrapper(parts[0][0]):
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


def _outputs_of(results: Sequence[Result]) -> "list[weakref.ref[Output] | None]":
    """Weakly, since a node's attributes outlive its backward."""
    return [None if r.output is None else weakref.ref(r.output) for r in results]


def _parts(ctx: Any, grads: Sequence[Tensor]) -> list[_Part]:
    if any(check.modified() for check in getattr(ctx, "version_checks", ())):
        raise modified_error(ctx.options.owner, ctx.inverts)
    try:
        tensors = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise modified_error(ctx.options.owner, ctx.inverts) from error
    for budget in ctx.budgets:
        budget.step_ended = True
    parts = zip(grads, _split(tensors, len(grads)), ctx.outputs, strict=True)
    return [_part(grad, Saved(*saved), ctx, output and output()) for grad, saved, output in parts]


def _part(grad: Tensor, saved: Saved, ctx: Any, output: Output | None) -> _Part:
    """A stock activation that saves its output takes its slope from what was written there."""
    options: Options = ctx.options
    out = output.exposed() if output and options.slope_from_output else None
    if out is None:
        return grad, saved, options

    def slope(out: Tensor) -> Tensor:
        name = ACTIVATIONS[options.activation].name
        below = out + options.param if name == "elu" else options.param * (name == "leaky_relu")
        return torch.where(out > 0, out.new_ones(()), below)

    if ctx.inverts:  # then the kernel needs the activation, and applies the old slope
        old = saved.source
        return grad * torch.where(out == old, 1, slope(out) / slope(old)), saved, options
    return grad * slope(out), saved, options._replace(activation=CODES["identity"], param=1.0)
