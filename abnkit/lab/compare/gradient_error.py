"""Measures a gradient's error against a float64 model that takes the same branches.

A kink is an input at which an activation's slope jumps, such as 0 for ReLU. Rounding puts a few
values on the other side of a kink, or changes which value a max pool picks. Either gradient is
right there, but in a new ResNet-50 those few differences come to several percent with any layers,
and would hide the layers' own error.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abnkit.lab.common.measure import relative_error
from abnkit.memory._private import TorchDispatchMode
from abnkit.memory.step import Step
from abnkit.ops.activations import CODES
from abnkit.ops.formulas import wide_dtype

# The masks of these layers depend on the dtype and on the compiler, so they are switched off.
_RANDOM_LAYERS = ("Dropout", "DropPath", "DropBlock", "StochasticDepth", "RReLU")
_FLOAT16_SCALES = (2.0**12, 2.0**6, 1.0)

Kinks = tuple[float, ...]
# An activation's entry has its kinks and a mask for each. A max pool's has only its indices.
Branches = list[tuple[Kinks, Tensor]]
_KINKS: dict[str, Kinks] = {
    **dict.fromkeys(("relu", "leaky_relu", "prelu", "elu", "selu"), (0.0,)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3.0, 3.0)),
    "relu6": (0.0, 6.0),
}
_POOLS = {f"{kind}max_pool{dims}d" for kind in ("", "adaptive_") for dims in (1, 2, 3)}
# The keys are the functions themselves, because torch.compile cannot read a function's name.
_NAMES = {
    getattr(owner, name + ending): name
    for name in (*_KINKS, *_POOLS, "hardtanh")
    for ending in ("", "_")
    for owner in ((F,) if name in _POOLS else (F, torch, Tensor))
    if hasattr(owner, name + ending)
}
_NUDGE = 1e-12  # how far past a kink a value is moved
_FARTHEST = 1.5  # no rounding error moves a value this far
_MOST_DIFFERING = 0.3  # no rounding error changes the branch of this share of the values
_SAMPLE = 10_000


class GradientCheck:
    """Compares a step's gradients with those of a stock model that has the same weights."""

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
        with warnings.catch_warnings():
            # The branches that the mode holds count against a model's budget.
            warnings.filterwarnings("ignore", "abnkit cannot meet budget")
            with mode:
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


def _kinks_of(name: str, args: Any, kwargs: Any) -> Kinks:
    if name == "hardtanh":
        bounds = {"min_val": -1.0, "max_val": 1.0} | kwargs
        bounds |= zip(("min_val", "max_val"), args[1:], strict=False)
        return float(bounds["min_val"]), float(bounds["max_val"])
    return _KINKS[name]


def _above(x: Tensor, kinks: Kinks) -> Tensor:
    """Returns, for each kink, a mask of the values above it.

    As in autograd, a value exactly on the first kink counts as below it, and one on a later kink as
    above.
    """
    return torch.stack([x > kinks[0], *(x >= kink for kink in kinks[1:])])


def _winners(pool: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
    winners: Tensor = pool(args[0].detach(), *args[1:], **{**kwargs, "return_indices": True})[1]
    return winners


class _AtBranches(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _NAMES.get(func, "")
        if not (name and args and torch.is_grad_enabled() and args[0].requires_grad):
            return func(*args, **kwargs)
        if name in _POOLS:
            return self.pool(func, args, kwargs)
        return self.activate(func, args, kwargs, _kinks_of(name, args, kwargs))

    def activate(self, func: Callable[..., Any], args: Any, kwargs: Any, kinks: Kinks) -> Any:
        raise NotImplementedError

    def pool(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Recording(_AtBranches):
    """Records which side of each kink the values fall on, and which ones max pools pick.

    It never reads a norm's output before its activation, which would prevent fusion.
    """

    def __init__(self) -> None:
        super().__init__()
        self.branches: Branches = []

    def activate(self, func: Callable[..., Any], args: Any, kwargs: Any, kinks: Kinks) -> Any:
        if torch.compiler.is_compiling():
            self.branches.append((kinks, _above(args[0].detach(), kinks)))
            return func(*args, **kwargs)
        if len(kinks) > 1:
            with _TwoKinks(kinks, self.branches):
                return func(*args, **kwargs)
        out = func(*args, **kwargs)
        # The output has the input's sign, except after a PReLU, whose slope may be negative.
        signs = args[0] if _NAMES[func] == "prelu" else out
        self.branches.append((kinks, _above(signs.detach(), kinks)))
        return out

    def pool(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.branches.append(((), _winners(func, args, kwargs)))
        return func(*args, **kwargs)


class _TwoKinks(TorchDispatchMode):
    """Records the branches of one activation, such as ReLU6, from the op that computes it."""

    def __init__(self, kinks: Kinks, branches: Branches) -> None:
        super().__init__()
        self._kinks, self._branches = kinks, branches

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name.startswith("hard"):  # hardtanh, hardswish or hardsigmoid
            self._branches.append((self._kinks, _above(args[0], self._kinks)))
        elif name.endswith("write") and args[-4] != CODES["identity"]:
            # A fused kernel never rounds the norm's output to 16 bits, so this must not either.
            wide = [x if x is None else x.to(wide_dtype(x.dtype)) for x in args[:-4]]
            rebuild = getattr(getattr(torch.ops, op.namespace), name.replace("write", "rebuild"))
            values = rebuild(*wide, CODES["identity"], 1.0)
            self._branches.append((self._kinks, _above(values, self._kinks)))
        return op(*args, **(kwargs or {}))


class Following(_AtBranches):
    """Makes a model take recorded branches, by moving each value that differs across its kink."""

    def __init__(self, branches: Branches) -> None:
        super().__init__()
        self._waiting: dict[tuple[Kinks, torch.Size], list[Tensor]] = defaultdict(list)
        for kinks, taken in branches:
            self._waiting[kinks, taken.shape].append(taken)

    def activate(self, func: Callable[..., Any], args: Any, kwargs: Any, kinks: Kinks) -> Any:
        values = args[0].data  # so that autograd sees no change
        own = _above(values, kinks)
        if (taken := self._match(kinks, own)) is not None:
            for kink, is_above, was_above in zip(kinks, own, taken, strict=True):
                where = (is_above != was_above).nonzero(as_tuple=True)
                if len(differing := values[where]):
                    across = kink + _NUDGE * (2 * was_above[where].to(values.dtype) - 1)
                    values[where] = across.where((differing - kink).abs() < _FARTHEST, differing)
        return func(*args, **kwargs)

    def pool(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (winners := self._match((), _winners(func, args, kwargs))) is None:
            return func(*args, **kwargs)
        start = -int(_NAMES[func][-2])
        return args[0].flatten(start).gather(-1, winners.flatten(start)).view_as(winners)

    def _match(self, kinks: Kinks, own: Tensor) -> Tensor | None:
        """Takes the most similar mask, because parallel paths may have run in another order."""
        waiting, every = self._waiting[kinks, own.shape], own.numel() // _SAMPLE | 1
        sample = own.flatten()[::every]
        shares = [float((taken.flatten()[::every] != sample).float().mean()) for taken in waiting]
        if shares and min(shares) < _MOST_DIFFERING:
            return waiting.pop(shares.index(min(shares)))
        return None


def same_branches(first: Branches, second: Branches) -> bool:
    return len(first) == len(second) and all(
        kinks == other_kinks and torch.equal(taken, other)
        for (kinks, taken), (other_kinks, other) in zip(first, second, strict=True)
    )
