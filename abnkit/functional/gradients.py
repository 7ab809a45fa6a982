"""One device's part of a layer's forward and backward, whichever tensor it saves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit import ops
from abnkit._torch_private import is_wrapper
from abnkit.functional.kept_channels import Budget, Keep
from abnkit.functional.options import Options
from abnkit.ops import Running, formulas, packing, reference
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.layout import dense, kept_like
from abnkit.remat.recipes import Output
from abnkit.remat.scope import Scope

Gradients = tuple[Tensor | None, ...]  # of x, residual, weight and bias


class Call(NamedTuple):
    """It saves its output and the kept channels if given `keep`, else `x`.

    With a `scope`, it also leaves there the recipe for its output.
    """

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    running: Running
    options: Options
    keep: Keep | None
    overwrite: bool
    scope: Scope | None


class Saved(NamedTuple):
    """What backward starts from. It reads the table, and never the parameters' values.

    They are saved for their dtypes, for double backward, and for autograd to check.
    """

    source: Tensor  # the input, the output, or the input's codes
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    table: Tensor
    kept_or_ranges: Tensor | None = None
    slots_or_sides: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return self.source.dtype == torch.uint8

    def gradients(self, grad: Tensor, options: Options, wanted: Sequence[bool]) -> Gradients:
        if not torch.compiler.is_compiling() and is_wrapper(grad):
            return self._batched_gradients(grad, options, wanted)
        if self.is_packed:
            sums = self.sums(grad, options)
            return self.gradients_from_sums(grad, options, wanted, sums, sums)
        return self._backward(grad, options, wanted, None, self._parameter_dtypes(wanted))

    def sums(self, grad: Tensor, options: Options) -> Tensor:
        kernels = ops.kernels_for(self.source)
        op = kernels.packed_sums if self.is_packed else kernels.backward_sums
        sums: Tensor = op(grad, *self._operands(options))
        return sums

    def gradients_from_sums(
        self, grad: Tensor, options: Options, wanted: Sequence[bool], own: Tensor, total: Tensor
    ) -> Gradients:
        """The input's takes the `total` of all parts' sums, the parameters' this part's `own`."""
        joined = total.to(self.source.device) if options.training else None
        inputs = self._backward(grad, options, wanted, joined, (None, None))
        return *inputs[:2], *self._parameter_gradients(own, wanted)

    def _backward(
        self,
        grad: Tensor,
        options: Options,
        wanted: Sequence[bool],
        sums: Tensor | None,
        dtypes: Sequence[torch.dtype | None],
    ) -> Gradients:
        kernels, operands = ops.kernels_for(self.source), (grad, *self._operands(options), sums)
        passes_on = wanted[1] and self.residual is None and _adds_last(options)
        inputs = wanted[0], wanted[1] and not passes_on
        if self.is_packed:
            grad_x, grad_residual, *rest = kernels.packed_backward(*operands, inputs)
        else:
            grad_x, grad_residual, *rest = kernels.backward(
                *operands, options.training, inputs, *dtypes
            )
        return grad_x, grad if passes_on else grad_residual, *rest

    def _batched_gradients(
        self, grad: Tensor, options: Options, wanted: Sequence[bool]
    ) -> Gradients:
        """For a batch of gradients at once, as in a vectorized Jacobian, which no kernel takes."""
        recover = packing.recover if self.is_packed else reference.recover
        normalised, grad_y = recover(grad, *self._operands(options))
        sums = formulas.gradient_sums(normalised, grad_y)
        joined = sums if options.training else None
        inputs = formulas.input_gradient(normalised, grad_y, self.table, joined), grad_y
        return (
            *(
                g.to(grad.dtype) if wants else None
                for g, wants in zip(inputs, wanted, strict=False)
            ),
            *self._parameter_gradients(sums, wanted),
        )

    def _parameter_dtypes(self, wanted: Sequence[bool]) -> list[torch.dtype | None]:
        pairs = zip((self.weight, self.bias), wanted[2:], strict=True)
        return [tensor.dtype if wants and tensor is not None else None for tensor, wants in pairs]

    def _parameter_gradients(self, sums: Tensor, wanted: Sequence[bool]) -> Gradients:
        pairs = zip((sums[2], sums[1]), self._parameter_dtypes(wanted), strict=True)
        return tuple(None if dtype is None else row.to(dtype, copy=True) for row, dtype in pairs)

    def _operands(self, options: Options) -> tuple[Any, ...]:
        source, kept = dense(self.source), self.kept_or_ranges
        if kept is not None and not self.is_packed:
            kept = kept_like(kept, source)
        activation = options.activation, options.param
        return source, self.residual, self.table, kept, self.slots_or_sides, *activation


class Result(NamedTuple):
    out: Tensor
    kept: Tensor | None
    saved: Saved
    output: Output | None = None  # what a scope knows of `out`


def budgets_of(calls: Sequence[Call]) -> list[Budget]:
    return [call.keep.budget for call in calls if call.keep and call.keep.budget]


def run_forward(call: Call, moments: Tensor | None) -> Result:
    x, residual, weight, bias, running, options, keep, overwrite, scope = call
    if scope is not None and scope.bits and keep is None and packing.is_worth_packing(x):
        return _run_packing(call, scope, moments)
    limit, capacity, budget = (None, None, None) if keep is None else keep
    out, table, kept, slots = ops.forward(
        *(x, residual, weight, bias, moments, overwrite, running, options.training),
        *(options.momentum, options.eps, options.activation, options.param, limit, capacity),
    )
    if budget is not None:
        budget.record(slots)
    if keep is not None:
        output = None if scope is None else scope.announce_inverting(out, residual)
        return Result(out, kept, Saved(out, residual, weight, bias, table, kept, slots), output)
    if scope is None:
        return Result(out, kept, Saved(x, residual, weight, bias, table))
    saved = Saved(x, None if _adds_last(options) else residual, weight, bias, table)
    rebuild, activation = ops.kernels_for(x).rebuild, (options.activation, options.param)
    output = scope.announce(
        out, lambda *sources: rebuild(*sources, *activation), (x, residual, table), saved
    )
    return Result(out, kept, saved, output)


def _adds_last(options: Options) -> bool:
    """With no activation, the residual's gradient is the output's, whatever its values."""
    return options.activation == CODES["identity"]


def _run_packing(call: Call, scope: Scope, moments: Tensor | None) -> Result:
    x, residual, weight, bias, running, options = call[:6]
    kernels, activation, dtype = ops.kernels_for(x), (options.activation, options.param), x.dtype
    table = ops.make_table(
        *(x, weight, bias, moments, running, options.training),
        *(options.momentum, options.eps, *activation),
    )
    out, codes, ranges, sides = kernels.pack(x, residual, table, *activation)
    needed = None if ACTIVATIONS[options.activation].straight else residual
    saved = Saved(codes, needed, weight, bias, table, ranges, sides)
    output = scope.announce(
        out,
        lambda *sources: kernels.unpack(*sources, *activation, dtype),
        (codes, residual, table, ranges),
        saved,
    )
    return Result(out, None, saved, output)
