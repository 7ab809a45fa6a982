"""Records the branch that each value takes in a ReLU or max pool, for a float64 copy to follow."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abnkit.functional.gradients import Saved
from abnkit.memory.trees import tensors_in
from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.formulas import pre_activation

Kinks = tuple[float, ...]
# An activation has its kinks and a mask for each. A max pool has no kinks, and its indices.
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
_NUDGE = 1e-12
_FARTHEST = 1.5  # no rounding error moves a value this far
_MOST_DIFFERING = 0.3  # no rounding error changes the branch of this share of the values
_SAMPLE = 10_000


def _kinks_of(name: str, args: Any, kwargs: Any) -> Kinks:
    if name == "hardtanh":
        bounds = {"min_val": -1.0, "max_val": 1.0} | kwargs
        bounds |= zip(("min_val", "max_val"), args[1:], strict=False)
        return float(bounds["min_val"]), float(bounds["max_val"])
    return _KINKS.get(name, ())


def _above(x: Tensor, kinks: Kinks) -> Tensor:
    """A value that is exactly on a kink counts as outside, as in autograd."""
    return torch.stack([x > kinks[0], *(x >= kink for kink in kinks[1:])])


def _winners(pool: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
    winners: Tensor = pool(args[0].detach(), *args[1:], **{**kwargs, "return_indices": True})[1]
    return winners


class _AtBranches(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            for tensor in tensors_in((args, kwargs)):
                self.see(tensor)
        name = _NAMES.get(func, "")
        kinks = _kinks_of(name, args, kwargs)
        if (kinks or name in _POOLS) and args and torch.is_grad_enabled() and args[0].requires_grad:
            if kinks:
                self.at_kinks(args[0], kinks)
            elif (pooled := self.at_pool(func, args, kwargs)) is not None:
                return pooled
        return func(*args, **kwargs)

    def see(self, tensor: Tensor) -> None:
        pass

    def at_kinks(self, x: Tensor, kinks: Kinks) -> None:
        raise NotImplementedError

    def at_pool(self, pool: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
        raise NotImplementedError


class Recording(_AtBranches):
    def __init__(self) -> None:
        super().__init__()
        self.branches: Branches = []
        self._fused: set[object] = set()

    def see(self, tensor: Tensor) -> None:
        """abnkit's layers show only their output, whose autograd node names the activation."""
        node: Any = tensor.grad_fn
        if not hasattr(getattr(node, "options", None), "activation") or node in self._fused:
            return
        self._fused.add(node)
        name, out = ACTIVATIONS[node.options.activation].name, tensor.detach()
        kinks = _KINKS.get(name, ())
        if len(kinks) == 1:
            self.at_kinks(out, kinks)
        elif kinks and (saved := Saved(*node.saved_tensors[: len(Saved._fields)])).is_packed:
            self.branches.append((kinks, torch.stack([out != 0, out >= kinks[1]])))
        elif kinks:  # in 16 bits the output can round up to a kink that backward sees it below
            with torch.no_grad():
                self.at_kinks(pre_activation(*saved[:2], *saved.table), kinks)

    def at_kinks(self, x: Tensor, kinks: Kinks) -> None:
        self.branches.append((kinks, _above(x.detach(), kinks)))

    def at_pool(self, pool: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.branches.append(((), _winners(pool, args, kwargs)))


class Following(_AtBranches):
    """Moves each value that is on the other side of a kink just across it."""

    def __init__(self, branches: Branches) -> None:
        super().__init__()
        self._waiting: dict[tuple[Kinks, torch.Size], list[Tensor]] = defaultdict(list)
        for kinks, taken in branches:
            self._waiting[kinks, taken.shape].append(taken)

    def at_kinks(self, x: Tensor, kinks: Kinks) -> None:
        values = x.data  # so that autograd sees no change
        own = _above(values, kinks)
        if (taken := self._match(kinks, own)) is not None:
            for kink, is_above, was_above in zip(kinks, own, taken, strict=True):
                where = (is_above != was_above).nonzero(as_tuple=True)
                if len(differing := values[where]):
                    across = kink + _NUDGE * (2 * was_above[where].to(x.dtype) - 1)
                    values[where] = across.where((differing - kink).abs() < _FARTHEST, differing)

    def at_pool(self, pool: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
        if (winners := self._match((), _winners(pool, args, kwargs))) is None:
            return None
        start = -int(_NAMES[pool][-2])
        pooled: Tensor = args[0].flatten(start).gather(-1, winners.flatten(start))
        return pooled.view_as(winners)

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
