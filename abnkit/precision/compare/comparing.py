"""`compare_precision` measures each layer's error, and finds the modules that need float32."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.precision.autocast_lists import AutocastLists, following_lists, lists_for
from abnkit.precision.casting import HALVES, cast_model
from abnkit.precision.compare.probes import DIRECTIONS, Probes, error_of
from abnkit.precision.compare.report import LayerError, PrecisionComparison, StepError
from abnkit.precision.compare.runs import Format, Runner, StepResults
from abnkit.precision.stand_ins import StandIns, leaving_no_trace
from abnkit.precision.trace.findings import dtype_name, error_summary
from abnkit.precision.trace.forecast import FLOAT16_MAX
from abnkit.precision.wrappers import check_is_module, unwrapped

_TOLERANCES: dict[Format, float] = {
    torch.float16: 0.02,
    torch.bfloat16: 0.08,
    "tf32": 0.02,
    torch.float8_e4m3fn: 0.16,
    torch.float8_e5m2: 0.32,
}
_LARGEST_SCALE = 2.0**16
_MOST_PATTERNS = 8
# A cure with more modules is not reduced, since trying it without each one takes a step.
_MOST_THINNED = 8


def compare_precision(
    model: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    dtype: Format = torch.float16,
    autocast: bool = True,
    tolerance: float | None = None,
    autocast_lists: AutocastLists = "cpu",
) -> PrecisionComparison:
    """Reports the error that each layer inherits and adds, and the modules that need float32.

    It runs `model(*inputs, **kwargs)` and backward on copies, and changes nothing.

    Args:
        loss: takes the model's output, as float32. The default is the output's own `loss`, or
            else a random projection of it.
        dtype: the format that `.float32_modules` must make accurate. With a 16-bit dtype, both
            are measured. "tf32", torch.float8_e4m3fn and torch.float8_e5m2 round the operands of
            matrix products and convolutions, on any device.
        autocast: False casts the model and its inputs, as `model.half()` does.
        tolerance: the relative error allowed in each output: 0.02 in float16 and TF32, 0.08 in
            bfloat16, 0.16 in e4m3 and 0.32 in e5m2, unless given. The gradient's error may be as
            large as the square root of this.
        autocast_lists: "cuda" makes autocast on a CPU cast each op as it would on a GPU.
    """
    check_is_module("compare_precision", model)
    if dtype not in _TOLERANCES:
        raise ValueError(f"dtype must be one of {', '.join(map(repr, _TOLERANCES))}, got {dtype!r}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1, got {tolerance!r}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("compare_precision needs values, and this model is on the meta device")
    model = unwrapped(model)
    runner = Runner(model, (inputs, dict(kwargs or {})), loss, autocast)
    with following_lists(autocast_lists), leaving_no_trace(runner.device, model, StandIns()):
        cast_model(model, torch.float32, float32_norms=False)
        lists = lists_for(model) if autocast and dtype in HALVES else None
        return _Comparer(runner, tolerance).compare(dtype, lists)


class _Comparer:
    def __init__(self, runner: Runner, tolerance: float | None) -> None:
        self._runner, self._tolerance, self._probes = runner, tolerance, Probes()
        self._exact = runner.run(torch.float32)
        if not all(x.isfinite().all() for x in (self._exact.loss, *self._exact.gradients.values())):
            raise ValueError(
                "this step is not finite in float32 either, so 16 bits are not the cause. "
                "abnkit.trace_precision names the op."
            )
        self._watched = runner.run(torch.float32, probes=self._probes)
        gradients = [x for (_, way), x in self._probes.values.items() if way == "backward"]
        gradients += self._exact.gradients.values()
        largest = max((float(x.abs().max()) for x in gradients if x.numel()), default=0)
        # A GradScaler would settle near this scale. The 8 leaves room for gradients inside modules.
        room = FLOAT16_MAX / (8 * largest) if 0 < largest < math.inf else 1
        scale = min(max(2.0 ** math.floor(math.log2(room)), 1), _LARGEST_SCALE)
        self._scales = {each: scale if each == torch.float16 else 1.0 for each in _TOLERANCES}
        self._trials: dict[tuple[Format, frozenset[str]], StepError] = {}

    def compare(self, dtype: Format, lists: str | None) -> PrecisionComparison:
        formats = HALVES if dtype in HALVES else (dtype,)
        layers = self._layers(formats)
        steps = {dtype_name(each): self._judge(each, frozenset()) for each in formats}
        added: dict[str, float] = dict.fromkeys(self._probes.calls, 0.0)
        for layer in layers:
            added[layer.module] = max(added[layer.module], layer.added[dtype_name(dtype)] or 0)
        candidates = sorted(added, key=lambda name: -added[name])
        cure = smallest_cure(candidates, lambda names: self._judge(dtype, names).accurate) or []
        return PrecisionComparison(
            *(dtype_name(dtype), lists, self._scales[formats[0]], layers, steps),
            float32_modules=[name for name in added if name in cure],
            cured=self._judge(dtype, frozenset(cure)),
            trials=sum(half == dtype for half, _ in self._trials),
            patterns=self._as_patterns(cure),
            rounded_buffers=self._rounded_buffers(cure, dtype),
        )

    def _as_patterns(self, cure: list[str]) -> list[str]:
        """Shortens the names, where a pattern matches no other module."""
        modules, names = dict(self._runner.model.named_modules()), sorted(cure)
        for pattern, group in patterns_among(cure).items():
            if {name for name in modules if fnmatchcase(name, pattern)} == set(group):
                names = [*(name for name in names if name not in group), pattern]
        return names

    def _rounded_buffers(self, cure: list[str], dtype: Format) -> list[str]:
        """Names the buffers of these modules that a cast of the model would change."""
        if self._runner.autocast or isinstance(dtype, str) or dtype not in HALVES:
            return []
        model = self._runner.model
        named = (x for name in cure for x in model.get_submodule(name).named_buffers(name))
        return [n for n, x in named if x.is_floating_point() and not x.to(dtype).float().equal(x)]

    def _layers(self, formats: tuple[Format, ...]) -> tuple[LayerError, ...]:
        free = {dtype_name(dtype): self._watch(dtype, False).inherited for dtype in formats}
        forced = {dtype_name(dtype): self._watch(dtype, True).added for dtype in formats}
        keys = [(name, way) for way in DIRECTIONS for name in self._probes.calls]
        return tuple(
            LayerError(
                *key,
                inherited={dtype: errors.get(key) for dtype, errors in free.items()},
                added={dtype: errors.get(key) for dtype, errors in forced.items()},
            )
            for key in keys
            if any(key in errors for errors in (*free.values(), *forced.values()))
        )

    def _watch(self, dtype: Format, forced: bool) -> Probes:
        probes = Probes(self._probes, forced)
        try:
            results = self._runner.run(dtype, loss_scale=self._scales[dtype], probes=probes)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # `_attempt` meets the same error, and reports it.
            return probes
        owned: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for name in results.gradients.keys() & self._watched.gradients.keys():
            pair = results.gradients[name], self._watched.gradients[name]
            owned.setdefault(self._owner_of(name), []).append(pair)
        for owner, pairs in owned.items():
            probes.note_added(owner, "backward", error_of(pairs))
        for name in _broken_statistics(results, self._exact):
            probes.note_added(self._owner_of(name), "forward", math.inf)
        return probes

    def _owner_of(self, name: str) -> str:
        """Returns the nearest parent that is called. Attention's `out_proj`, for one, never is."""
        while name and name not in self._probes.calls:
            name = name.rpartition(".")[0]
        return name

    def _judge(self, dtype: Format, kept: frozenset[str]) -> StepError:
        if (dtype, kept) not in self._trials:
            scale = self._scales[dtype]
            step = self._attempt(dtype, kept, scale)
            while step.gradient == math.inf and step.output < math.inf and scale > 1:
                scale = max(scale / 256, 1)  # A GradScaler would lower it too.
                step = self._attempt(dtype, kept, scale)
            self._trials[dtype, kept] = step
        return self._trials[dtype, kept]

    def _attempt(self, dtype: Format, kept: frozenset[str], scale: float) -> StepError:
        exact, tolerance = self._exact, self._tolerance or _TOLERANCES[dtype]

        def goes_on(results: StepResults) -> bool:
            return not kept or _output_error(results, exact) <= tolerance

        try:
            results = self._runner.run(dtype, kept=sorted(kept), loss_scale=scale, goes_on=goes_on)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # If the model refuses the dtype, that is the result.
            return StepError(math.inf, None, False, False, error_summary(error))
        output, gradient = _output_error(results, exact), None
        if results.gradients:
            found = results.gradients
            gradient = error_of((found.get(n, x * 0), x) for n, x in exact.gradients.items())
        # An error e in forward flips about that share of ReLUs, which puts the gradient off by √e.
        accurate = output <= tolerance and (gradient or 0) <= math.sqrt(tolerance)
        return StepError(output, gradient, math.inf not in (output, gradient), accurate)


def _output_error(results: StepResults, exact: StepResults) -> float:
    """Returns the worst output's error. The loss may be near 0, so it need only be finite."""
    if not results.loss.isfinite() or _broken_statistics(results, exact):
        return math.inf
    if [x.shape for x in results.outputs] != [x.shape for x in exact.outputs]:
        return 1.0
    pairs = zip(results.outputs, exact.outputs, strict=True)
    return max((error_of([pair]) for pair in pairs), default=0.0)


def _broken_statistics(results: StepResults, exact: StepResults) -> list[str]:
    """Names the buffers that have overflowed in this step, and not in float32."""
    finite = [name for name, x in exact.statistics.items() if x.numel() and x.max() < math.inf]
    return [n for n, x in results.statistics.items() if n in finite and not x.max() < math.inf]


def smallest_cure(
    candidates: Sequence[str], cures: Callable[[frozenset[str]], bool]
) -> list[str] | None:
    """Tries the modules that have one role in repeated blocks first, and then any modules.

    `candidates` are all the modules that run, the likeliest first. "" is the whole model. `cures`
    runs a step with some modules in float32, and tells whether it was accurate.
    """
    if cures(frozenset()):
        return []
    ranked = [name for name in candidates if name]
    # Keeping one more module can undo a cure, since its result is cast back to 16 bits.
    groups = [*patterns_among(ranked).values()][:_MOST_PATTERNS]
    enough = next((names for names in groups if cures(frozenset(names))), None)
    if enough is not None and len(enough) > _MOST_THINNED:
        return enough
    sizes = [2**power for power in range(len(ranked).bit_length())] + [len(ranked)]
    tries = [*(ranked[:size] for size in sizes), [""]]
    enough = enough or next((names for names in tries if cures(frozenset(names))), None)
    if enough is None:
        return None
    chosen = frozenset(_needed(enough, frozenset(), cures))
    for name in sorted(chosen):
        others = chosen - {name}
        chosen = others | _narrowed(name, others, ranked, cures)
    while spare := next((name for name in sorted(chosen) if cures(chosen - {name})), None):
        chosen -= {spare}
    return sorted(chosen)


def patterns_among(names: Sequence[str]) -> dict[str, list[str]]:
    """Groups the modules that have one role in repeated blocks, under a pattern like "*.wo"."""
    groups = defaultdict(list)
    for name in names:
        if role := re.search(r"\.[^.\d][^.]*(\.\d+)*$", name):
            groups[f"*{role[0]}"].append(name)
    return {pattern: group for pattern, group in groups.items() if len(group) > 1}


def _needed(
    names: list[str], others: frozenset[str], cures: Callable[[frozenset[str]], bool]
) -> list[str]:
    """Returns those of `names` that must stay in float32, besides `others`, to cure the step.

    It tries to drop the last names first, since they are the least likely to be needed.
    """
    size = max(len(names) // 2, 1)
    while True:
        for start in reversed(range(0, len(names), size)):
            rest = names[:start] + names[start + size :]
            if cures(others.union(rest)):
                names = rest
        if size == 1:
            return names
        size //= 2


def _narrowed(
    name: str, others: frozenset[str], ranked: list[str], cures: Callable[[frozenset[str]], bool]
) -> frozenset[str]:
    """Returns modules inside `name` that cure the step as well as it does, or else `name`."""
    inside = [other for other in ranked if _holds(name, other)]
    parts = [part for part in inside if not any(_holds(other, part) for other in inside)]
    if not parts or not cures(others.union(parts)):
        return frozenset([name])
    chosen = frozenset(_needed(parts, others, cures))
    for part in sorted(chosen):
        rest = chosen - {part}
        chosen = rest | _narrowed(part, others | rest, inside, cures)
    return frozenset([name]) if chosen == set(parts) and len(parts) > 1 else chosen


def _holds(outer: str, inner: str) -> bool:
    return inner.startswith(f"{outer}.") if outer else bool(inner)
