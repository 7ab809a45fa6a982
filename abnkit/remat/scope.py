"""Saves a recipe in place of a layer's output, whoever asks autograd to save that output."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abnkit import _torch_private as private
from abnkit._torch_private import Hooks
from abnkit.ops.dispatch import is_concrete, plain_ops_needed
from abnkit.remat import storages
from abnkit.remat.recipes import (
    LONGEST_CHAIN,
    Checked,
    Handed,
    Output,
    Own,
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
        self._announced: dict[int, Callable[[Tensor], SavedTensor]] = {}

    def hooks(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self, _unpack)

    def __call__(self, tensor: Tensor) -> SavedTensor:
        if (announced := self._announced.pop(id(tensor), None)) is not None:
            return announced(tensor)
        if (output := self._rebuildable(tensor, LONGEST_CHAIN)) and output.recipe:
            return Read(Rebuilt(output.recipe, tensor), output)
        return Checked(tensor) if self.outer is None else Handed(tensor, self.outer)

    def announce(
        self,
        out: Tensor,
        rebuild: Callable[..., Tensor],
        sources: Sequence[Tensor | None],
        saved: Sequence[Tensor | None],
    ) -> Output:
        """A layer is about to save `saved`, and `rebuild(*sources)` will give its output."""
        shared = {id(t): self._source(t) for t in sources if t is not None}
        held = [None if tensor is None else shared[id(tensor)] for tensor in sources]
        # Beside 8-bit inputs the rebuilt outputs make the peak, so only every second one is held.
        recipe = Recipe(rebuild, held, thrifty=self.bits is not None)
        output = Output(self.outer, self.span)
        # By the time of a reader's backward, a parameter may have been stepped or resharded.
        trusted = not any(t is not None and private.is_parameter(t) for t in sources)
        output.describe(out, recipe if trusted else None)
        storages.add_output(out, output)
        for tensor in saved:
            if (source := shared.pop(id(tensor), None)) is not None:
                if isinstance(source, Rebuilt):
                    source.recipe.readers += 1
                self._announced[id(tensor)] = partial(_own, source, output)
        return output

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
        if (output := self._rebuildable(tensor, LONGEST_CHAIN - 1)) and output.recipe:
            return Rebuilt(output.recipe, tensor)
        source = (
            Checked(tensor) if self.outer is None else Shared(Handed(tensor, self.outer), tensor)
        )
        storages.add_source(tensor, source)
        return source

    def _rebuildable(self, tensor: Tensor, longest: int) -> Output | None:
        # A detached output may be read after its layer's graph has been freed.
        if not (tensor.requires_grad and is_concrete(tensor)):
            return None
        output = storages.output_at(tensor)
        if output is None or output.recipe is None or output.recipe.chain > longest:
            return None
        if output.view.dtype != tensor.dtype or tensor.is_neg() or output.check.modified():
            return None
        if output.span is not None and not output.span.is_open:
            return None
        # A checkpoint runs again on an input that has no recipe, and must save just as often.
        return output if output.outer == self.outer else None


def _own(source: SavedTensor, output: Output, _: Tensor) -> SavedTensor:
    return Own(source, output)


def _unpack(saved: SavedTensor) -> Tensor:
    return saved.get()


def active_scope() -> Scope | None:
    hooks = private.saved_tensor_hooks()
    return hooks[0] if hooks is not None and isinstance(hooks[0], Scope) else None


def enclosing_hooks() -> Hooks | None:
    """The innermost saved-tensor hooks that are not ours."""
    scope = active_scope()
    return private.saved_tensor_hooks() if scope is None else scope.outer


def may_be_run_again() -> bool:
    """Whether this is a checkpointed segment, which needs its input again to recompute."""
    hooks = enclosing_hooks()
    return (
        private.in_backward()
        or private.in_custom_function()
        or (hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")
    )
