"""Measures the gradient that flows into each autograd node of the model.

The ops inside a node would not do: some of their results do not grow with the loss scale.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from abnkit.precision._private import current_backward_pass, node_number, unobserved
from abnkit.precision.trace.op_location import Locator
from abnkit.precision.trace.ranges import Histograms, Quantity
from abnkit.precision.trace.scans import can_scan
from abnkit.precision.trace.storage_states import StorageStates


class GradientRanges:
    def __init__(self, locator: Locator, states: StorageStates, histograms: Histograms) -> None:
        self.loss_scale = 1.0
        self._locator, self._states, self._histograms = locator, states, histograms
        self._handles: list[RemovableHandle] = []
        self._seen: set[tuple[int, int]] = set()

    def watch_from(self, running: Any) -> None:
        """Hooks all that comes after a running node, once for each backward pass."""
        this_pass = current_backward_pass()
        if (this_pass, node_number(running)) in self._seen or hasattr(running, "variable"):
            return
        self._seen.add((this_pass, node_number(running)))
        waiting = [running]
        while waiting:
            for node, _ in waiting.pop().next_functions:
                if node is None:
                    continue
                leaf = getattr(node, "variable", None)  # leaves' nodes all have one number
                key = (this_pass, node_number(node) if leaf is None else -id(leaf))
                if key in self._seen:
                    continue
                self._seen.add(key)
                waiting.append(node)
                origin = self._locator.origin_of(node)
                if origin.module is not None and not _transposes_a_leaf(node):
                    op = (node.name(), origin.source) if leaf is None else None
                    hook = partial(self._measure, origin.module, op, this_pass)
                    self._handles.append(node.register_prehook(hook))

    def release(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()
        self._seen.clear()

    def _measure(
        self, module: str, op: object, hooked_in: int, grads: Sequence[Tensor | None]
    ) -> None:
        if hooked_in != current_backward_pass():
            return
        quantity: Quantity = "weight gradient" if op is None else "gradient"
        with unobserved():
            for grad in filter(can_scan, grads):
                grad = grad.detach()
                extent = self._states.recall(grad)
                self._histograms.add(module, quantity, grad, extent, self.loss_scale, op)


def _transposes_a_leaf(node: Any) -> bool:
    """Tells whether the node only transposes a weight, whose own node measures that gradient."""
    return node.name() == "TBackward0" and hasattr(node.next_functions[0][0], "variable")
