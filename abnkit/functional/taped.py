"""Runs a layer's call on the engine's tape, and does in Python what the engine cannot.

The tape is the engine's record of a forward pass, from which backward recomputes tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abnkit import ops
from abnkit.functional.autograd import joined_backward, local_backward
from abnkit.functional.call import LayerCall, Options, absolute_scale
from abnkit.functional.gradients import Gradients, Part, Saved
from abnkit.functional.group_autograd import GroupCall, group_backward
from abnkit.functional.kept_channels import Forecast, plan_kept_channels
from abnkit.functional.naming import WeakOwner
from abnkit.functional.subclasses import PLAIN_TYPES
from abnkit.ops import Running
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.dispatch import counted_once
from abnkit.remat import engine
from abnkit.sync.processes import Exchange

_Settings = tuple[bool, float, int, float]  # training, eps, activation and its parameter


class Callbacks:
    """Holds the Python methods that the engine calls for one norm.

    The usual backward pass is in C++, as `NormBackward` in kernels/engine.
    """

    def __init__(self, owner: object) -> None:
        self._owner = WeakOwner(owner)

    def invert(
        self,
        x: Tensor,
        residual: Tensor | None,
        table: Tensor,
        moments: Tensor | None,
        out: Tensor,
        settings: _Settings,
    ) -> tuple[Any, ...]:
        """Writes `out`, and returns the kept channels, their slots and the forecast, or nothing."""
        options = self._options(settings)
        weight, bias = (getattr(options.owner, name, None) for name in ("weight", "bias"))
        keep = plan_kept_channels(LayerCall(x, residual, weight, bias, Running(), options))
        if keep is None:
            return ()
        # The statistics come from the table, since the running ones may have changed since.
        running = Running() if options.training else Running(table[0], table[1] ** -2)
        eps = options.eps if options.training else 0.0
        _, kept, slots = ops.kernels_for(x).forward(
            *(x, residual, table[2], table[3], moments, out, *running, options.training, 0.0, eps),
            *(options.activation, options.param, keep.limit, keep.capacity),
        )
        if keep.forecast is not None:
            keep.forecast.record(slots)
        return kept, slots, keep.forecast

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Any],
        tables: Sequence[Any],
        written: Tensor | None,
        wanted: Sequence[bool],
        settings: _Settings,
        exchange: Exchange | None,
        forecast: Forecast | None,
    ) -> Gradients:
        """Returns the gradients of the `inputs`: x, residual, weight, bias and a PReLU's slope."""
        table, affine, kept, slots = tables
        source, residual, weight, bias, _ = inputs
        saved = Saved(source, residual, weight, bias, table, kept, slots)
        part = Part(grad, saved, self._options(settings))
        if forecast is not None:
            forecast.end_step([grad])
        if written is not None:
            part = _with_slopes_of(written, part)
        if affine is not None:
            return group_backward(part.grad, (*inputs, table, affine, kept), part.options, wanted)
        if exchange is not None:
            return joined_backward([part], [tuple(wanted[:4])], exchange)
        return local_backward(part, tuple(wanted[:4]), inverts=slots is not None)

    @staticmethod
    def activation_backward(
        grad: Tensor,
        before: Tensor,
        slope: Tensor | None,
        written: Tensor | None,
        activation: int,
        param: float,
    ) -> Gradients:
        """Returns the gradients of the activation's input, `before`, and of a PReLU's slope."""
        if written is not None:
            return grad * _slopes_at(written, activation, param), None
        if slope is None and torch.is_grad_enabled():  # not every backward op has a derivative
            after = ACTIVATIONS[activation].value(before := before.view_as(before), param)
            return *torch.autograd.grad(after, before, grad, create_graph=True), None
        if slope is None:
            return ACTIVATIONS[activation].backward(grad, before, param), None
        by_channel = slope.view(-1, *[1] * (before.dim() - 2))
        grad_slope = torch.where(before > 0, 0, grad * before).sum_to_size(by_channel.shape)
        return torch.where(before > 0, grad, grad * by_channel), grad_slope.view(-1)

    def _options(self, settings: _Settings) -> Options:
        training, eps, activation, param = settings
        return Options(self._owner.get(), training, None, eps, activation, param, False)


def new_site(owner: object, inverts: bool = False) -> Any:
    site = engine.library.Site(Callbacks(owner))
    site.inverts = inverts
    return site


def run_on_tape(
    call: LayerCall,
    skipped: Tensor | None,
    moments: Tensor | None = None,
    exchange: Exchange | None = None,
) -> Tensor | None:
    """Returns None, with nothing written, for a call that the engine does not take."""
    x, residual, weight, bias, running, options, invert, inplace, site = call
    owner, training, momentum, eps, activation, param, absolute = options
    if not PLAIN_TYPES.issuperset(map(type, (x, residual, weight, bias, *running))) or x is None:
        return None
    fused = None
    if site is None:
        invert, fused = invert and options.invertible, (activation, param)
        # The engine does not invert a functional call, which has nowhere to remember its kept
        # channels. Nor can it check the number of channels with no weight or running mean.
        if (invert and (inplace or type(owner) is str)) or (weight is None and running[0] is None):
            return None
        if absolute and weight is not None and weight.is_floating_point():
            weight = absolute_scale(weight, eps)
        site = new_site(owner, invert)
    mean, var, batches, _ = counted = counted_once(running, training)
    out: Tensor | None = engine.library.batch_norm(
        *(site, x, residual, weight, bias, mean, var, batches),
        *(skipped if counted is running else None, training, momentum, eps, fused),
        *(moments, exchange),
    )
    return out


def run_group_on_tape(call: GroupCall) -> Tensor | None:
    x, residual, weight, bias, _, groups, options, _ = call
    if not PLAIN_TYPES.issuperset(map(type, call[:4])):
        return None
    fused = options.activation, options.param
    out: Tensor | None = engine.library.group_norm(
        new_site(options.owner), x, residual, weight, bias, groups, options.eps, fused
    )
    return out


def declare_output(out: Tensor, call: LayerCall, table: Tensor) -> None:
    """Lets backward rebuild the output of a call that autograd.py has run."""
    site = call.site or new_site(call.options.owner)
    fused = call.options.activation, call.options.param
    engine.library.declare_output(site, out, call.x, call.residual, table, fused)


def _slopes_at(out: Tensor, activation: int, param: float) -> Tensor:
    name = ACTIVATIONS[activation].name
    below = out + param if name == "elu" else param * (name == "leaky_relu")
    return torch.where(out > 0, out.new_ones(()), below)


def _with_slopes_of(written: Tensor, part: Part) -> Part:
    """Makes backward take the activation's slopes from `written`, its overwritten output.

    That is what a stock activation does if it saves its output.
    """
    grad, saved, options = part
    slopes = _slopes_at(written, options.activation, options.param)
    # A layer that inverts needs its activation, so its kernel will apply the old slopes.
    if saved.slots is not None:
        old = _slopes_at(saved.source, options.activation, options.param)
        return part._replace(grad=grad * torch.where(written == saved.source, 1, slopes / old))
    # A packed form has a bit mask, which only an activation with a kink reads. Leaky ReLU with
    # slope 1 reads it, and changes nothing.
    line = CODES["leaky_relu" if saved.is_packed else "identity"]
    return Part(grad * slopes, saved, options._replace(activation=line, param=1.0))
