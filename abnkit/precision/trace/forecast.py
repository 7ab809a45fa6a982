"""Measures the activations and gradients of a traced step, from which float16 is predicted.

A float32 trace cannot show a cast to float32, as in the norms of T5 and Llama. Nor can it tell
that an infinity would do no harm, as in the tanh of GPT-2's activation. So a module whose results
are too large for float16 is run again in float16, to see whether it really fails.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from abnkit._module_stack import running_modules
from abnkit.precision import _private as private
from abnkit.precision.stand_ins import StandIns, attributes_of, leaving_no_trace, snapshot
from abnkit.precision.trace.op_call import OpCall
from abnkit.precision.trace.op_location import Locator, nodes_from
from abnkit.precision.trace.ranges import FLOAT16_MAX, Histograms, Quantity
from abnkit.precision.trace.scans import Extent, can_scan
from abnkit.precision.trace.signatures import STATISTICS, Value
from abnkit.precision.trace.storage_states import StorageStates
from abnkit.precision.trees import tensors_of

_TOO_LARGE = "too large"  # This names the part of a histogram that float16 cannot hold.


class Forecast:
    def __init__(self, locator: Locator, states: StorageStates) -> None:
        self.histograms, self.loss_scale = Histograms(), 1.0
        self._locator, self._states = locator, states
        self._handles: list[RemovableHandle] = []
        self._hooked: set[tuple[int, int]] = set()
        self._to_check: dict[nn.Module, Any] = {}  # It maps running modules to their arguments.
        self._not_to_check: set[nn.Module] = set()

    def add_results(self, call: OpCall, results: list[Value], extents: list[Extent]) -> None:
        """Adds the results of an op in the forward pass of one of the model's modules."""
        location = call.location
        assert location.module is not None
        in_layer = location.in_abnkit or call.signature.is_abnkit
        for index, ((name, _, tensor), extent) in enumerate(zip(results, extents, strict=True)):
            if location.recomputing or (in_layer and not _is_layers_output(call, tensor)):
                continue
            if name in STATISTICS:
                self.histograms.add(location.module, "running statistics", tensor, extent)
            elif index == 0:  # The other results are for backward, and are always float32.
                part = None
                if tensor.dtype == torch.float32 and FLOAT16_MAX < extent.largest < 3e38:
                    part, module = _TOO_LARGE, running_modules()[0]
                    self._to_check[module] = private.call_in_progress(module)
                self.histograms.add(location.module, "activation", tensor, extent, part=part)

    def note_opaque_op(self) -> None:
        """Notes that the running modules must not run again, as they may wait for other ranks."""
        self._not_to_check.update(running_modules())

    def note_return(self, name: str, module: nn.Module, result: Any, tracing: Any) -> None:
        """Forgets the module's results that were too large, if it works in float16 all the same."""
        if (batch := self._to_check.pop(module, None)) and not self.histograms.saw_16_bits:
            if module not in self._not_to_check and _works_in_half(module, batch, result, tracing):
                self.histograms.discard(name, _TOO_LARGE)
            else:
                self._not_to_check.add(module)

    def follow_loss_scale(self, call: OpCall) -> None:
        """Reads the scale when a `GradScaler` applies it, and resets it at the next forward."""
        if call.location.in_scaler and call.signature.name == "aten.mul":
            if call.args[0].requires_grad:
                self.loss_scale = float(call.args[1]) or 1.0
        elif call.location.module is not None:
            self.loss_scale = 1.0
            self.remove_hooks()

    def watch_gradients_after(self, running: Any) -> None:
        """Hooks the autograd nodes that follow the running one, once in each backward pass.

        Measuring the ops inside a node would be wrong, as some do not grow with the loss scale.
        """
        this_pass = private.current_backward_pass()
        is_hooked = (this_pass, private.node_number(running)) in self._hooked
        if is_hooked or hasattr(running, "variable"):
            return
        for node in nodes_from([running]):
            is_leaf = hasattr(node, "variable")  # The nodes of all leaves share one number.
            key = (this_pass, -id(node.variable) if is_leaf else private.node_number(node))
            module, source = self._locator.origin_of(node)[:2]
            is_new = key not in self._hooked and node is not running
            self._hooked.add(key)
            if is_new and module is not None and not _transposes_a_leaf(node):
                op = None if is_leaf else (node.name(), source)
                hook = partial(self._add_gradients, module, op, this_pass)
                self._handles.append(node.register_prehook(hook))

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._hooked.clear()

    def _add_gradients(
        self, module: str, op: object, hooked_in: int, gradients: Sequence[Tensor | None]
    ) -> None:
        if hooked_in != private.current_backward_pass():
            return
        quantity: Quantity = "weight gradient" if op is None else "gradient"
        with private.unobserved():
            for gradient in map(Tensor.detach, filter(can_scan, gradients)):
                extent = self._states.recall(gradient)
                self.histograms.add(module, quantity, gradient, extent, self.loss_scale, op)


def _is_layers_output(call: OpCall, tensor: Tensor) -> bool:
    """Tells the output of an abnkit layer from its sums and statistics, which are never 16-bit."""
    writes = call.signature.family.endswith(("forward", "write", "copy", "scatter"))
    return writes and tensor.dim() > 1 and tensor.itemsize <= max(call.args[0].itemsize, 4)


def _transposes_a_leaf(node: Any) -> bool:
    """Tells whether the node only transposes a weight, whose own node measures that gradient."""
    return node.name() == "TBackward0" and hasattr(node.next_functions[0][0], "variable")


def _works_in_half(module: nn.Module, batch: Any, result: Any, tracing: Callable[..., Any]) -> bool:
    """Tells whether the module's result fits in float16, and a trace in float16 finds no fault."""
    given = [x for x in tensors_of(batch) if x.dtype == torch.float32]
    halves = StandIns(lambda x: x.half() if x.dtype == torch.float32 else x.clone())
    with private.without_modes(), torch.no_grad():
        own = (*tensors_of(result), *module.parameters(), *module.buffers())
        if not given or not all(map(_fits, own)):
            return False
        # An input that is too large is the fault of the module that made it.
        halves.update({id(x): x.clamp(-FLOAT16_MAX, FLOAT16_MAX).half() for x in given})
        try:
            with leaving_no_trace(given[0].device, attributes_of(module), halves), torch.no_grad():
                args, kwargs = snapshot(batch, halves.of)
                with tracing(module) as tracer:
                    module.forward(*args, **kwargs)
        except Exception:  # A module that refuses float16 does not work in it.
            return False
    return tracer.report.first is None


def _fits(tensor: Tensor) -> bool:
    """Tells whether float16 holds the values. A mask of finfo.min would change with the dtype."""
    is_wide = tensor.dtype == torch.float32
    return not is_wide or bool((tensor.half().isfinite() | (tensor < -3e38)).all())
