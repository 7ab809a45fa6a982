"""Measures a gradient's error against float64, on the same side of every ReLU's kink.

Rounding puts a few values on the other side of a ReLU's kink, or changes a max pool's winner.
Either gradient is right there, but in a fresh ResNet-50 those few differences come to several
percent, whatever the layers, and would hide the layers' own error. So the float64 model takes the
branches that the measured model took.
"""

import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abnkit.lab.common.measure import relative_error
from abnkit.lab.compare.branches import Branches, Following, Recording, same_branches
from abnkit.memory.step import Step

# The masks of these layers depend on the dtype and on the compiler, so they are switched off.
_RANDOM_LAYERS = ("Dropout", "DropPath", "DropBlock", "StochasticDepth", "RReLU")
_FLOAT16_SCALES = (2.0**12, 2.0**6, 1.0)


class GradientCheck:
    """Compares steps with that of a stock model, which has the same weights and keys."""

    def __init__(self, stock: Step) -> None:
        self._exact = replace(stock, precision=torch.float64)
        self._last: tuple[Branches, dict[str, Tensor]] | None = None

    def error(self, step: Step) -> float:
        """Returns the relative L2 error over all parameters."""
        scaled = step.policy is not None and step.policy.dtype == torch.float16
        for scale in _FLOAT16_SCALES if scaled else (1.0,):
            recording = Recording()
            measured = _gradients(step, recording, scale)
            if all(gradient.isfinite().all() for gradient in measured.values()):
                break
        # Methods with the same forward pass share the slow float64 one.
        if self._last is None or not same_branches(self._last[0], recording.branches):
            self._last = None
            self._last = recording.branches, _gradients(self._exact, Following(recording.branches))
        exact = self._last[1]
        return relative_error((measured[name] for name in exact), exact.values())


def _gradients(step: Step, mode: TorchFunctionMode, scale: float = 1.0) -> dict[str, Tensor]:
    with replace(step, optimizer=None).on_copies() as step:
        for module in filter(_is_random, step.model.modules()):
            module.eval()
        with mode, warnings.catch_warnings():
            # The branches that the mode holds would count against a model's budget.
            warnings.filterwarnings("ignore", "abnkit cannot meet budget")
            loss = step.forward()
        step.backward(loss * scale)
        return {
            name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() / scale
            for name, p in step.model.named_parameters()
            if p.requires_grad
        }


def _is_random(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(word in type(module).__name__ for word in _RANDOM_LAYERS)
