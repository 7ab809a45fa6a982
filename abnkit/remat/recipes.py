"""What `recompute` leaves in the graph in place of each saved tensor. `get` gives the tensor."""

import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from abnkit import _torch_private as private
from abnkit._torch_private import Hooks
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.layout import is_dense
from abnkit.remat.version_check import VersionCheck

MOST_LINKS_HELD = 6  # each adds a tensor to the peak
LONGEST_CHAIN = 2 * MOST_LINKS_HELD


class SavedTensor(Protocol):
    def get(self) -> Tensor: ...


class View:
    """Where a tensor lies in its storage."""

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.strides = tensor.dtype, tensor.stride()
        self._place = tensor.shape, self.strides, tensor.storage_offset()

    def of(self, other: Tensor) -> Tensor:
        if (other.shape, other.stride(), other.storage_offset()) == self._place:
            return other
        return other.as_strided(*self._place)

    def on(self, storage: UntypedStorage) -> Tensor:
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=self.dtype, device=storage.device)
            shape, strides, offset = self._place
            return empty.set_(storage, offset, shape, strides)


class Checked:
    """The tensor itself, with the check for later changes that hooks turn off in autograd."""

    def __init__(self, tensor: Tensor) -> None:
        # An output would keep its own node alive. A leaf's `.data` may be swapped and put back.
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = private.version(tensor)

    def get(self) -> Tensor:
        if private.version(self._tensor) != self._version:
            raise modified_error(f"a {self._tensor.dtype} tensor of {self._tensor.numel()} values")
        return self._tensor

    def preserve(self, storage: UntypedStorage) -> None:
        """Takes a copy, since `storage`, which holds the tensor, may be about to change."""
        if private.version(self._tensor) == self._version:
            with torch.inference_mode(False):
                self._tensor = self._tensor.detach().clone()
            self._version = private.version(self._tensor)


class Private:
    """A tensor that no other code has seen, and so none can write to."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get(self) -> Tensor:
        return self._tensor


class Handed:
    """Left with enclosing hooks, such as a checkpoint's or `save_on_cpu`'s."""

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        self._packed, self._unpack = hooks[0](tensor), hooks[1]

    def get(self) -> Tensor:
        return self._unpack(self._packed)


class _ForOneBackward:
    """Holds a tensor for later readers in the same backward pass, and never past its end."""

    _held: tuple[object, Tensor] | None = None

    def forget(self) -> None:
        self._held = None

    def _recall(self) -> Tensor | None:
        held = self._held
        return held[1] if held is not None and held[0] == self._occasion(held[1]) else None

    def _hold(self, tensor: Tensor) -> None:
        if private.in_backward():
            self._held = self._occasion(tensor), tensor
            forget = weakref.WeakMethod(self.forget)
            private.after_backward(lambda: (method := forget()) and method())

    def _occasion(self, tensor: Tensor) -> object:
        return private.backward_id()


class Shared(_ForOneBackward):
    """A `Handed` that a recipe and its layer both read. A checkpoint gives it out only once."""

    def __init__(self, handed: Handed, tensor: Tensor) -> None:
        self._saved: SavedTensor = handed
        self._view = View(tensor)
        self._dense = tensor.dim() > 1 and is_dense(tensor)
        self._check = VersionCheck(tensor) if is_concrete(tensor) else None

    def get(self) -> Tensor:
        if self._check is not None and self._check.modified():
            raise modified_error("a layer's input, residual or parameter")
        tensor, strides = self._recall(), self._view.strides
        if tensor is None:
            tensor = self._saved.get()
            if self._dense and tensor.stride() != strides:  # offloading can lose the layout
                tensor = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
            self._hold(tensor)
            if tensor.is_cuda:
                self._arrived = torch.cuda.current_stream(tensor.device).record_event()
        elif tensor.is_cuda:  # the copy back may still be running, on another stream
            stream = torch.cuda.current_stream(tensor.device)
            stream.wait_event(self._arrived)
            tensor.record_stream(stream)
        return tensor

    def preserve(self, storage: UntypedStorage) -> None:
        """As `Checked.preserve`. The hooks may hold the very tensor, or make it again."""
        if self._check is not None and not self._check.modified():
            with torch.inference_mode(False):
                self._saved, self._check = Checked(self._view.on(storage).clone()), None


class Recipe(_ForOneBackward):
    """How to make a layer's output again. Its readers share it until the layer's own backward.

    Making it makes the whole chain of residuals behind it, whose links wait for their own readers.
    A long or `thrifty` chain holds only every second link meanwhile, and makes the others twice.
    """

    def __init__(
        self, rebuild: Callable[..., Tensor], sources: Sequence[SavedTensor | None], thrifty: bool
    ) -> None:
        self._rebuild, self._sources = rebuild, sources
        self.chain: int = 1
        for source in sources:
            if type(source) is Rebuilt and source.recipe.chain >= self.chain:
                self.chain = source.recipe.chain + 1
        self._thins = thrifty or self.chain > MOST_LINKS_HELD
        self.readers = 0

    def get(self, thinned: bool) -> Tensor:
        out = None if self._held is None else self._recall()
        if out is None:
            thins = thinned or self._thins
            sources = [
                source.get(thins) if type(source) is Rebuilt else source and source.get()
                for source in self._sources
            ]
            if torch.is_grad_enabled():
                with torch.no_grad():
                    out = self._rebuild(*sources)
            else:
                out = self._rebuild(*sources)
            if self.readers > 1 and not (thinned and self.chain % 2):
                self._hold(out)
        return out

    def _occasion(self, tensor: Tensor) -> object:
        # Nothing would make a reader on another stream wait for the rebuild.
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        return private.backward_id(), stream


class Span:
    """A stretch of forward in which every write to an output is seen."""

    def __init__(self) -> None:
        self.is_open = True
        self.outputs: list[weakref.ref[Output]] = []

    def close(self) -> None:
        """There will be no more readers, and an output must keep nothing past its backward."""
        self.is_open = False
        for found in self.outputs:
            if (output := found()) is not None:
                output.recipe = None
        self.outputs.clear()


class Output:
    """A layer's output. Its node owns this, so an output that is kept keeps nothing else."""

    check: VersionCheck
    view: View
    recipe: Recipe | None = None  # for later readers, while there can be any
    _exposed: Tensor | None = None

    def __init__(self, outer: Hooks | None, span: Span | None, is_hooked: bool = True) -> None:
        """Unless `is_hooked`, no `Own` will tell it when its layer's backward begins."""
        self.outer, self.span, self.is_hooked = outer, span, is_hooked

    def describe(self, out: Tensor, recipe: Recipe | None, witness: Tensor | None = None) -> None:
        self.check, self.view, self.recipe = VersionCheck(out, witness), View(out), recipe
        self._recipe = recipe and weakref.ref(recipe)

    def expose(self, storage: UntypedStorage) -> None:
        """Holds the output itself from now on, since it can be written with no trace."""
        self.recipe, self._exposed = None, self.view.on(storage)
        self.check.alias.data = self._exposed  # which is how the C++ node learns of it

    def exposed(self) -> Tensor | None:
        """What stock operations would find in backward, if that may differ from a rebuild."""
        return None if self._exposed is None or self.check.modified() else self._exposed

    def forget(self, *_: object) -> None:
        if self._recipe and (recipe := self._recipe()):
            recipe.forget()


class Rebuilt:
    """A layer's output, or a view of it, as the layer wrote it."""

    def __init__(self, recipe: Recipe, view: Tensor) -> None:
        self.recipe, self.view = recipe, View(view)
        recipe.readers += 1

    def get(self, thinned: bool = False) -> Tensor:
        return self.view.of(self.recipe.get(thinned))


class Read:
    """A `Rebuilt` that an operation saved which would otherwise hold the output itself."""

    def __init__(self, rebuilt: Rebuilt, output: Output) -> None:
        self._rebuilt, self._output = rebuilt, output

    def get(self) -> Tensor:
        exposed, rebuilt = self._output.exposed(), self._rebuilt
        return rebuilt.view.of(rebuilt.recipe.get(False) if exposed is None else exposed)


class Own:
    """A tensor that a layer saved itself. Its backward comes after that of every reader."""

    def __init__(self, source: SavedTensor, output: Output) -> None:
        self._source, self._output = source, output

    def get(self) -> Tensor:
        self._output.forget()
        tensor = self._source.get()
        if isinstance(self._source, Shared):
            self._source.forget()
        return tensor


def modified_error(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation ({what}). Under abnkit.recompute() these include the input and residual of "
        "each layer whose output is rebuilt. Hint: "
        "torch.autograd.set_detect_anomaly(True) shows the operation that needed it."
    )
