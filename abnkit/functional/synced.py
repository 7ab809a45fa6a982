"""Runs one call of a sync layer, on a batch that may be spread over processes and replicas."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from abnkit import _torch_private as private
from abnkit import ops
from abnkit.functional.autograd import apply_node, naming_failures
from abnkit.functional.call import LayerCall, needs_gradient
from abnkit.functional.checks import check_tensors, one_value_error
from abnkit.functional.layer import plan_call, run_layer, with_scale, with_tensors
from abnkit.functional.naming import describe
from abnkit.functional.subclasses import is_subclass, run_on_subclasses
from abnkit.functional.taped import declare_output, run_on_tape
from abnkit.ops import Running
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.ops.layout import dense
from abnkit.remat import engine
from abnkit.remat.scope import may_be_run_again
from abnkit.sync.groups import GroupChoice, announced_ranks, default_group
from abnkit.sync.moments import merge
from abnkit.sync.pairing import Identity
from abnkit.sync.processes import Exchange
from abnkit.sync.replicas import current_replica


class _Share(NamedTuple):
    """Holds what one replica, or one process, contributes to a synchronised call."""

    part: LayerCall
    moments: Tensor
    identity: Identity | None
    grad_enabled: bool


def run_synced_layer(part: LayerCall, choice: GroupChoice, identity: Identity | None) -> Tensor:
    """Trains on the statistics of the whole batch. `identity` is None for a functional call."""
    if is_alone(choice, identity) and not private.is_replica(part.options.owner):
        return run_layer(part)
    return _run_with_peers(part, choice, identity)


def is_alone(choice: GroupChoice, identity: Identity | None) -> bool:
    """Returns whether there is neither another rank nor another replica to synchronise with."""
    return (
        default_group() is None
        and choice.was_launched_alone()
        and current_replica() is None
        and (identity is not None or not private.in_data_parallel_thread())
    )


@private.never_compiled
def _run_with_peers(part: LayerCall, choice: GroupChoice, identity: Identity | None) -> Tensor:
    if any(map(is_subclass, part[:4])):
        return run_on_subclasses(
            lambda *plain: _run_with_peers(with_tensors(part, plain), choice, identity), *part[:4]
        )
    owner, replica = part.options.owner, current_replica()
    if replica is None and (private.is_replica(owner) or private.in_data_parallel_thread()):
        raise RuntimeError(
            f"{describe(owner)} is training under nn.DataParallel, whose replicas cannot share "
            "statistics. Use abnkit.DataParallel in its place, or DistributedDataParallel."
        )
    with naming_failures(owner):
        group = choice.peers()
    if default_group() is None and (setting := announced_ranks()):
        # The text names no layer, so Python shows it once for a whole model.
        warnings.warn(
            f"{setting} says that there are several ranks, but there is no process group, so sync "
            "layers use this process's statistics alone. Call "
            "torch.distributed.init_process_group before training.",
            stacklevel=1,
        )
    if replica is None and group is None:
        return run_layer(part)

    check_tensors(part)
    if part.x.is_meta:
        return run_layer(part)
    _refuse_what_cannot_sync(owner, in_replica=replica is not None)
    part = part._replace(x=dense(part.x))
    moments = ops.kernels_for(part.x).moments(part.x.detach())
    share = _Share(part, moments, identity, torch.is_grad_enabled())
    if replica is None:
        with naming_failures(owner):
            return _run_joined(group, [share])[0]
    with replica.failing_together(), naming_failures(owner):
        out = replica.combine(share, partial(_run_joined, group))
    # The replicas share one autograd node, which the engine does not see being made.
    node: Any = out.grad_fn
    if hasattr(node, "tables") and not node.inverts and engine.current_tape() is not None:
        declare_output(out, part, node.tables[replica.number])
    return out


def _refuse_what_cannot_sync(owner: object, in_replica: bool) -> None:
    if plain_ops_needed():
        raise RuntimeError(
            f"{describe(owner)} cannot share statistics under torch.export, torch.jit.trace, "
            "torch.func or forward-mode differentiation. Call .eval() first, or use ABN."
        )
    if in_replica and may_be_run_again():
        raise RuntimeError(
            f"{describe(owner)} is in a checkpointed segment of a replica, which backward would "
            "run again without the other replicas. Put the checkpoint around "
            "abnkit.DataParallel, or use DistributedDataParallel."
        )


def _run_joined(group: "dist.ProcessGroup | None", shares: list[_Share]) -> tuple[Tensor, ...]:
    """Merges the statistics over replicas and then over ranks, and returns each part's output."""
    _check_same_layer(shares)
    parts = [share.part for share in shares]
    first, moments = parts[0], shares[0].moments
    if len(parts) > 1:
        moments = merge(torch.stack([share.moments.to(first.x.device) for share in shares]))
    differentiable = any(map(needs_gradient, parts))

    exchange = None
    if group is None:
        count = sum(part.x.numel() for part in parts) // first.x.size(1)
    else:
        exchange = Exchange(group, shares[0].identity, first.x.device)
        moments, others_need_it = exchange.forward(moments, _is_float64(first), differentiable)
        count = int(moments[0, 0]) if moments.is_cpu else -1  # the host must not wait for a GPU
        if others_need_it and not differentiable and torch.is_grad_enabled():
            parts[0], differentiable = _with_a_node(first), True
    if count == 1:
        raise one_value_error(first.options.owner, "one in the joined batch")

    if len(parts) == 1 and engine.current_tape() is not None:
        out = run_on_tape(parts[0], first.running.skipped, moments, exchange)
        if out is not None:
            return (out,)
    plans = [
        plan_call(part, differentiable)._replace(
            moments=moments.to(part.x.device), exchange=exchange
        )
        for part in parts
    ]
    first, *others = map(with_scale, parts)
    if not others:
        return apply_node([first], plans)
    # Only the first replica's running statistics outlive the call.
    calls = [first, *(call._replace(running=Running()) for call in others)]
    if (tape := engine.current_tape()) is None or plans[0].keep is not None:
        return apply_node(calls, plans)
    outs: tuple[Tensor, ...] = tape.call_with_hooks(partial(apply_node, calls, plans))
    return outs


def _check_same_layer(shares: list[_Share]) -> None:
    def key(share: _Share) -> tuple[object, ...]:
        part = share.part
        return share.identity, share.grad_enabled, part.x.size(1), part.options[1:]

    for number, share in enumerate(shares[1:], 1):
        if key(share) != key(shares[0]):
            raise RuntimeError(
                f"{describe(shares[0].part.options.owner)} in replica 0 was paired with "
                f"{describe(share.part.options.owner)} in replica {number}. Every replica must "
                "run the same sync layers in the same order, settings and grad mode"
            )


def _is_float64(part: LayerCall) -> bool:
    """Returns whether the layer is float64, by its own tensors if it has any.

    All ranks must agree, and an empty batch may have any dtype.
    """
    known = next(t for t in (part.weight, part.running.mean, part.x) if t is not None)
    return known.dtype == torch.float64


def _with_a_node(part: LayerCall) -> LayerCall:
    """Gives autograd a reason to run this part's backward, which the other ranks will wait for."""
    bias = part.x.new_zeros(part.x.size(1)) if part.bias is None else part.bias.detach()
    return part._replace(bias=bias.requires_grad_())
