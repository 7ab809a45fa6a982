"""Checks what the optimizer does to the weights, to find a run that stalls with no infinity."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abnkit.precision.casting import HALVES
from abnkit.precision.monitor.readings import totals_of
from abnkit.precision.monitor.replay import WEIGHTS, finding_without_op
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.scans import can_scan, local_values, spaced_values
from abnkit.precision.trace.tracing import tracing

_MASTERS = 'Let the optimizer update float32 master weights, as Policy("O2", dtype) does'
_SCALE = "Scale the loss with torch.amp.GradScaler or a Policy, or use bfloat16."
# Each kind of stall has the share from which it is reported, its message, and its cure.
STALLS = {
    "lost updates": (
        0.5,
        "{:.0%} of the updates round away in the 16-bit weights",
        f"{_MASTERS}, or use an optimizer with stochastic rounding, such as torchao's.",
    ),
    "underflow": (0.25, "The float16 gradients of {:.0%} of the layers underflow", _SCALE),
    "zero gradients": (
        0.5,
        "The gradients of {:.0%} of the weights are all zero",
        f"Look for a loss that is stuck, or for an underflow in float16. {_SCALE}",
    ),
    "eps": (
        1e-9,
        "The optimizer's eps rounds to 0 in float16 for {:.0%} of the weights",
        f"{_MASTERS}, or raise eps to 1e-4.",
    ),
    "stale autocast": (
        1e-9,
        "The optimizer steps inside an autocast block, so forward goes on reading the cached "
        "casts of the old weights",
        "End the autocast block before backward, or give it cache_enabled=False.",
    ),
}
# An optimizer that rounds stochastically also leaves most weights as they are in one step.
_STEPS_TO_MOVE = 200


@dataclass(frozen=True)
class Stall:
    """Gives a reason why the run learns less than it should, though every value is finite."""

    kind: str
    step: int
    share: float
    modules: tuple[str, ...]  # The worst module comes first.

    @classmethod
    def among(cls, kind: str, step: int, counts: Sequence[tuple[str, float, float]]) -> "Stall":
        """Builds a stall of this kind from its share of the whole model.

        Each of `counts` holds a module's name, the share of it that is affected, and its size.
        """
        share = sum(part * size for _, part, size in counts) / sum(size for *_, size in counts)
        ranked = sorted(counts, key=lambda count: (-count[1], -count[2]))
        return cls(kind, step, share, (*dict.fromkeys(x[0] for x in ranked if x[1] >= 0.5),))

    @property
    def is_serious(self) -> bool:
        return self.share >= STALLS[self.kind][0]

    @property
    def cure(self) -> str:
        return STALLS[self.kind][2]

    def __str__(self) -> str:
        text = f"{STALLS[self.kind][1].format(self.share)}, at step {self.step}."
        if self.modules:
            more = f" and {len(self.modules) - 3} more" * (len(self.modules) > 3)
            text += f" It affects {', '.join(map(module_label, self.modules[:3]))}{more}."
        return f"{text} {self.cure}"


class UpdateChecks:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._is_stock = type(optimizer).step.__module__.startswith("torch.optim.")
        self._rates: dict[int, Any] = {}  # Each group had this learning rate in the last step.
        # This maps a weight to an earlier step, and some of its values at that step.
        self._earlier: dict[Tensor, tuple[int, Tensor]] = {}
        # Each entry has a module's name, a weight, and a mask of its nonzero gradients.
        self._watched: list[tuple[str, Tensor, Tensor]] = []
        self._was_zero = False
        self._probe: Tensor | None = None
        self._cast: Any = None  # This is the autograd node of autocast's cast of `_probe`.

    def note_rates(self) -> None:
        self._rates = {id(group): group.get("lr") for group in self._optimizer.param_groups}

    def before(self, step: int) -> list[Stall]:
        """Measures the gradients, and notes some values of each 16-bit weight."""
        zeros, eps, self._watched = [], [], []
        for name, weight, group in self._weights():
            if not (gradient := local_values(weight.grad)).numel():
                continue
            zeros.append((name, float(not gradient.any()), gradient.numel()))
            is_small = isinstance(group.get("eps"), float) and 0 < group["eps"] <= 2**-25
            eps.append((name, float(is_small and weight.dtype == torch.float16), gradient.numel()))
            if weight.dtype in HALVES and not weight.grad.is_sparse and self._at_full_rate(group):
                if self._is_stock or weight not in self._earlier:
                    self._earlier[weight] = step, _sample(weight)
                self._watched.append((name, weight, _sample(gradient) != 0))
        if not zeros:
            return []
        # Layers that start at zero, as LoRA's do, hold other gradients at zero for a step.
        zero = Stall.among("zero gradients", step, zeros)
        was_zero, self._was_zero = self._was_zero, zero.is_serious
        stalls = [zero] if was_zero or not self._was_zero else []
        return [*stalls, Stall.among("eps", step, eps)] if self._is_stock else stalls

    def after(self, step: int) -> list[Stall]:
        """Measures the share of weights that had a gradient and kept their values."""
        counts, (watched, self._watched) = [], (self._watched, [])
        for name, weight, pushed in watched:
            since, earlier = self._earlier[weight]
            if self._is_stock or step - since >= _STEPS_TO_MOVE:
                del self._earlier[weight]
                if total := int(pushed.sum()):
                    lost = int((pushed & (_sample(weight) == earlier)).sum())
                    counts.append((name, lost / total, weight.numel() * total / len(pushed)))
        return [Stall.among("lost updates", step, counts)] if counts else []

    def stale_casts(self, step: int, device: str) -> list[Stall]:
        """Reports an autocast block that has kept its cached casts since the last update."""
        if self._probe is None or self._probe.device.type != device:
            self._probe = torch.ones(1, 1, device=device, requires_grad=True)
        # Autocast caches its cast of this leaf as it does those of the weights.
        with torch.enable_grad():
            node: Any = (self._probe @ self._probe).grad_fn
        earlier, self._cast = self._cast, node.next_functions[0][0]
        if earlier is not self._cast or hasattr(earlier, "variable"):
            return []
        weights = [(n, p) for n, p in self._model.named_parameters() if p.requires_grad]
        weights = [(name, weight) for name, weight in weights if weight.dim() > 1]
        cached = [(n.rpartition(".")[0], float(p.dtype == torch.float32), 1) for n, p in weights]
        return [Stall.among("stale autocast", step, cached)] if cached else []

    def overflows(self) -> list[Finding]:
        """Finds a weight or optimizer state that is not finite, and the op that made it so."""
        named = [
            (name, key, local_values(tensor), weight, group)
            for name, weight, group in self._weights()
            for key, tensor in (*self._optimizer.state.get(weight, {}).items(), ("weight", weight))
            if isinstance(tensor, Tensor) and tensor.is_floating_point()
        ]
        if all(total.isfinite().all() for total in totals_of([entry[2] for entry in named])):
            return []
        for name, key, tensor, weight, group in named:
            if not (tensor.isfinite() | _is_mask(tensor, weight.grad)).all():
                is_traceable = self._is_stock and can_scan(weight) and can_scan(weight.grad)
                found = self._traced_again(weight, group) if is_traceable else []
                found = found or [finding_without_op(WEIGHTS, key, tensor)]
                return [replace(finding, module=name) for finding in found]
        return []

    def _traced_again(self, weight: Tensor, group: dict[str, Any]) -> list[Finding]:
        """Traces one more update of a copy, in which what is not finite has been reset."""

        def repaired(value: Any) -> Any:
            return value.detach().nan_to_num(0) if can_scan(value) else copy.deepcopy(value)

        twin = nn.Parameter(weight.detach().nan_to_num(0, 0, 0))
        twin.grad = repaired(weight.grad)
        state = {key: repaired(value) for key, value in self._optimizer.state[weight].items()}
        optimizer, defaults = object.__new__(type(self._optimizer)), self._optimizer.defaults
        parts = {"state": defaultdict(dict, {twin: state}), "defaults": dict(defaults)}
        optimizer.__setstate__(parts | {"param_groups": [group | {"params": [twin]}]})
        with tracing(self._model) as tracer:
            optimizer.step()
        return tracer.report.findings

    def _weights(self) -> list[tuple[str, Any, dict[str, Any]]]:
        """Returns the module's name, the weight and its group, for each weight with a gradient."""
        names = {p: name.rpartition(".")[0] for name, p in self._model.named_parameters()}
        for pair in vars(self._optimizer).get("_abnkit_masters", ()):
            names[pair.master] = names.get(pair.parameter, "")
        groups = self._optimizer.param_groups
        return [(names.get(p, ""), p, g) for g in groups for p in g["params"] if p.grad is not None]

    def _at_full_rate(self, group: dict[str, Any]) -> bool:
        """Tells whether the rate is near its peak. Small updates are intended at other times."""
        if id(group) not in self._rates or group.get("lr") is None:
            return id(group) in self._rates
        peak = group.get("max_lr", group.get("initial_lr", 0))
        return bool(0 < group["lr"] <= self._rates[id(group)] and group["lr"] >= peak / 2)


def _is_mask(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Finds the values of -inf that a weight holds on purpose, which get no gradient."""
    matches = can_scan(gradient) and gradient.shape == tensor.shape
    return tensor.isneginf() & (gradient == 0 if matches else True)


def _sample(tensor: Tensor) -> Tensor:
    return spaced_values(local_values(tensor).detach().contiguous()).clone()
