"""Computes a layer's gradients on one device, from whichever tensors forward saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit import ops
from abnkit._torch_private import is_wrapper
from abnkit.functional.call import Options
from abnkit.ops import formulas, reference
from abnkit.ops.activations import CODES
from abnkit.ops.layout import dense, kept_like
from abnkit.ops.packing import as_packed

Gradients = tuple[Tensor | None, ...]  # the gradients of x, residual, weight and bias


class Saved(NamedTuple):
    """Holds the tensors that backward starts from.

    Backward takes the values of weight and bias from the table. The parameters themselves are saved
    for their dtypes, for double backward, and so that autograd notices a change.
    """

    source: Tensor  # the input, the output, or the input in 8 bits
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    table: Tensor
    kept: Tensor | None = None  # the kept channels, a bit mask, or the scales of the 8 bits
    slots: Tensor | None = None

    @property
    def is_packed(self) -> bool:
        return self.kept is not None and self.kept.dtype == torch.uint8

    @property
    def is_coded(self) -> bool:
        return self.source.dtype == torch.uint8

    def gradients(self, grad: Tensor, options: Options, wanted: Sequence[bool]) -> Gradients:
        if not torch.compiler.is_compiling() and is_wrapper(grad):
            return self._batched_gradients(grad, options, wanted)
        return self._backward(grad, options, wanted, None, self._parameter_dtypes(wanted))

    def sums(self, grad: Tensor, options: Options) -> Tensor:
        sums: Tensor = ops.kernels_for(self.source).backward_sums(grad, *self._operands(options))
        return sums

    def past_activation(self, grad: Tensor, options: Options) -> "Part":
        """Backpropagates through the activation with its bit mask.

        It returns the rest of the backward pass, as that of a layer with no activation.
        """
        grad_y = reference.recover(grad, *self._operands(options))[1].to(grad.dtype)
        linear = options._replace(activation=CODES["identity"], param=1.0)
        return Part(grad_y, self._replace(kept=None), linear)

    def gradients_from_sums(
        self, grad: Tensor, options: Options, wanted: Sequence[bool], own: Tensor, total: Tensor
    ) -> Gradients:
        """Uses the `total` sums of all ranks for the input, and its `own` for the parameters."""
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
        passes_on = wanted[1] and self.residual is None and options.adds_last
        inputs = wanted[0], wanted[1] and not passes_on
        grad_x, grad_residual, *rest = kernels.backward(
            *operands, options.training, inputs, *dtypes
        )
        return grad_x, grad if passes_on else grad_residual, *rest

    def _batched_gradients(
        self, grad: Tensor, options: Options, wanted: Sequence[bool]
    ) -> Gradients:
        """Takes a batch of gradients, as from a vectorized Jacobian, which no kernel can."""
        normalised, grad_y = reference.recover(grad, *self._operands(options))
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
        source, kept = dense(self.source), self.kept
        if kept is not None and self.is_packed:
            source = as_packed(source, kept)
        elif kept is not None:
            kept = kept_like(kept, source)
        activation = options.activation, options.param
        return source, self.residual, self.table, kept, self.slots, *activation


class Part(NamedTuple):
    """Holds one device's share of a layer's backward."""

    grad: Tensor
    saved: Saved
    options: Options
