"""Saves a recipe in place of a layer's output, whoever asks autograd to save that output."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from abnkit import _torch_private as private
from abnkit._torch_private import Hooks
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat import storages
from abnkit.remat.recipes import (
    LONGEST_CHAIN,
    Checked,
    Handed,
    Output,
    Own,
    Private,
    Read,
    Rebuilt,
    Recipe,
    SavedTensor,
    Shared,
    Span,
)


def recompute(bits: int | None = None) -> AbstractContextManager[None]:
    """Inside it, whatever would save an `ABN`'s output for backward has it rebuilt there instead.

    Only forward needs to run inside. It holds for this thread and for `abnkit.DataParallel`'s
    replicas. In compiled code, and in a checkpointed segment inside it, it changes nothing.

    Args:
        bits: with 8, the layers also keep their inputs as 8-bit integers. Forward stays exact,
            and gradients become approximate.
    """
    check_bits(bits)
    return nullcontext() if torch.compiler.is_compiling() else _Recompute(bits)


def check_bits(bits: object) -> None:
    if bits is not None and (isinstance(bits, float) or bits != 8):
        raise ValueError(
            f"bits must be None, for exact gradients, or 8, for approximate ones, got {bits!r}"
        )


class _Recompute(AbstractContextManager[None]):
    def __init__(self, bits: int | None) -> None:
        self._bits = bits
        self._entered: list[AbstractContextManager[Any]] = []

    def __enter__(self) -> None:
        hooks: AbstractContextManager[Any] = nullcontext()
        if not plain_ops_needed():
            hooks = Scope(self._bits, enclosing_hooks()).hooks()
        hooks.__enter__()
        self._entered.append(hooks)

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


class Scope:
    """The pack hook. Only the innermost hooks apply, so it hands what it keeps to `outer`."""

    def __init__(self, bits: int | None, outer: Hooks | None, span: Span | None = None) -> None:
        self.bits, self.outer, self.span = bits, outer, span
        self.is_plain = outer is None and span is not None
        self._announced: dict[int, Callable[[Tensor], SavedTensor]] = {}

    def hooks(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self, unpack)

    def inner(self, bits: int | None, outer: Hooks | None) -> "Scope":
        """For a converted module that is called inside this scope."""
        return Scope(bits, outer, self.span)

    def __call__(self, tensor: Tensor) -> SavedTensor:
        if self._announced and (announced := self._announced.pop(id(tensor), None)) is not None:
            return announced(tensor)
        if type(tensor) is Tensor and (found := self._rebuilt(tensor, LONGEST_CHAIN, 1)):
            return Read(*found)
        return Checked(tensor) if self.outer is None else Handed(tensor, self.outer)

    def announce(
        self,
        out: Tensor,
        rebuild: Callable[..., Tensor],
        sources: Sequence[Tensor | None],
        saved: Sequence[Tensor | None],
    ) -> Output:
        """A layer is about to save `saved`, and `rebuild(*sources)` will give its output."""
        output = Output(self.outer, self.span)
        self.describe(output, out, rebuild, self.expect(output, sources, saved), sources)
        return output

    def expect(
        self,
        output: Output,
        sources: Sequence[Tensor | None],
        saved: Sequence[Tensor | None],
        unseen: Tensor | None = None,
    ) -> list[SavedTensor | None]:
        """The first half of `announce`. Returns what stands for the `sources`."""
        shared: dict[int, SavedTensor] = {
            id(tensor): Private(tensor) if tensor is unseen else self._source(tensor)
            for tensor in sources
            if tensor is not None
        }
        held = [*map(shared.get, map(id, sources))]
        for tensor in saved:
            if (source := shared.pop(id(tensor), None)) is not None:
                if type(source) is Rebuilt:
                    source.recipe.readers += 1
                self._announced[id(tensor)] = partial(_own, source, output)
        return held

    def expect_nothing(self) -> None:
        self._announced.clear()

    def describe(
        self,
        output: Output,
        out: Tensor,
        rebuild: Callable[..., Tensor],
        held: Sequence[SavedTensor | None],
        sources: Sequence[Tensor | None],
        witness: Tensor | None = None,
    ) -> None:
        """The second half, once there is an output."""
        # Beside 8-bit inputs the rebuilt outputs make the peak, so only every second one is held.
        recipe: Recipe | None = Recipe(rebuild, held, self.bits is not None)
        for tensor in sources:
            # By the time of a reader's backward, a parameter may have been stepped or resharded.
            if tensor is not None and private.is_parameter(tensor):
                recipe = None
        output.describe(out, recipe, witness)
        storages.add_output(out, output)

    def announce_inverting(self, out: Tensor, residual: Tensor | None) -> Output:
        """A layer is about to save these two. Autograd first counts the write to `out`."""
        output = Output(self.outer, self.span)

        def save_output(tensor: Tensor) -> SavedTensor:
            output.describe(tensor, None)
            storages.add_output(tensor, output)
            return Own(self._source(tensor), output)

        self._announced[id(out)] = save_output
        if residual is not None:
            self._announced[id(residual)] = lambda tensor: Own(self._source(tensor), output)
        return output

    def _source(self, tensor: Tensor) -> SavedTensor:
        if type(tensor) is Tensor and (found := self._rebuilt(tensor, LONGEST_CHAIN - 1, 2)):
            return found[0]
        source = (
            Checked(tensor) if self.outer is None else Shared(Handed(tensor, self.outer), tensor)
        )
        storages.add_source(tensor, source)
        return source

    def _rebuilt(self, tensor: Tensor, longest: int, reads: int) -> tuple[Rebuilt, Output] | None:
        # A detached output may be read after its layer's graph has been freed.
        output = storages.output_at(tensor) if tensor.requires_grad else None
        if output is None or (recipe := output.recipe) is None or recipe.chain > longest:
            return None
        if output.view.dtype != tensor.dtype or tensor.is_neg() or output.check.modified():
            return None
        # A checkpoint runs again on an input that has no recipe, and must save just as often.
        if output.outer != self.outer or (output.span is not None and not output.span.is_open):
            return None
        if not output.is_hooked and recipe.readers + reads > 1 and tensor.grad_fn is not None:
            # Readers that retain their graph would hold the rebuilt output to the end of backward.
            output.is_hooked = True
            tensor.grad_fn.register_prehook(output.forget)
        return Rebuilt(recipe, tensor), output


def _own(source: SavedTensor, output: Output, _: Tensor) -> SavedTensor:
    return Own(source, output)


unpack = methodcaller("get")


def active_scope() -> Scope | None:
    hooks = private.saved_tensor_hooks()
    return hooks[0] if hooks is not None and isinstance(hooks[0], Scope) else None


def enclosing_hooks() -> Hooks | None:
    """The innermost saved-tensor hooks that are not ours."""
    scope = active_scope()
    return private.saved_tensor_hooks() if scope is None else scope.outer


def is_checkpointed() -> bool:
    """Whether a non-reentrant checkpoint takes what is saved, in forward or to recompute."""
    hooks = enclosing_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def may_be_run_again() -> bool:
    """Whether this is a checkpointed segment, which needs its input again to recompute."""
    return private.in_backward() or private.in_custom_function() or is_checkpointed()
