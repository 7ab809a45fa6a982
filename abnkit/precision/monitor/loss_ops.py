"""Records the ops between the model's calls and backward, so that the tracer can run them again.

These are the loss, and any code between the model's parts. They are few, so every step records
them, and one bad batch is enough to name the op. Only their inputs from elsewhere are kept.
"""

import sys
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abnkit.precision._private import BackgroundMode, run_op
from abnkit.precision.monitor.readings import Reading
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.op_location import Source, is_in_scaler, users_line
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trace.signatures import Signature, signature_of, tensors_in
from abnkit.precision.trace.tracing import tracing

_MOST_OPS = 4096  # of one step
# Their results are numbers, handles, or the same memory again.
_NOT_RECORDED = (
    "detach",
    "alias",
    "local_scalar_dense",
    "record_function_enter_new",
    "record_function_exit",
    "record_stream",
)
_LARGEST_TOTAL = 1024  # values; a result of at most this size is checked at every step


@dataclass(slots=True)
class _Input:
    number: int
    requires_grad: bool


class _Op(NamedTuple):
    op: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[int | None]  # their numbers
    source: Source | None
    grad_enabled: bool


class LossOps:
    """The recorded ops of one step. Each tensor has a number, and is known by its memory."""

    def __init__(self) -> None:
        self.ops: list[_Op] = []
        self.losses: list[Tensor] = []
        self._totals: list[tuple[Source | None, Tensor]] = []  # small float16 results, as sums are
        self._numbers: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()
        self._given: dict[int, Tensor] = {}  # those that no recorded op made
        self._ends: dict[int, float] = {}  # what the step goes on with, and a gradient for each
        self._unscaled: dict[int, Tensor] = {}  # each loss, by the number of its scaled value
        self._reading: Reading | None = None
        self._count = 0

    def start_reading(self) -> None:
        self._reading = Reading([total for _, total in self._totals]) if self._totals else None

    def overflows(self) -> set[object]:
        """Returns the lines at which a small float16 result, such as a sum, was not finite."""
        if self._reading is None or (finite := np.isfinite(self._reading.values())).all():
            return set()
        parts = np.split(finite, np.cumsum([total.numel() for _, total in self._totals]))
        return {
            line for (line, _), part in zip(self._totals, parts, strict=False) if not part.all()
        }

    def note_model_inputs(self, tensors: list[Tensor]) -> None:
        """Notes that these tensors matter. A gradient of 0 will show any infinite derivative."""
        if self.ops:
            numbers = (self._number(x) for x in tensors if can_scan(x))
            self._ends |= {number: 0.0 for number in numbers if number is not None}

    def note_losses(self, tensors: Any) -> None:
        for tensor in filter(can_scan, tensors):
            if (number := self._number(tensor)) is not None:
                self._ends[number] = float(tensor.numel() == 1)
                tensor = self._unscaled.get(number, tensor)
            if tensor.numel() == 1 and not tensor.is_complex():
                self.losses.append(tensor.detach().clone())

    def run(self, op: Any, signature: Signature, args: Any, kwargs: Any) -> Any:
        if is_in_scaler(frame := sys._getframe(1)):  # the replay runs without the loss scale
            result = op(*args, **kwargs)
            if signature.family == "mul" and can_scan(args[0]) and args[0].requires_grad:
                number = self._input(args[0]).number
                self._places(result)[_layout(result)] = number
                self._unscaled[number] = args[0].detach()
            return result
        written = [x.tensor for x in tensors_in(signature.written, args, kwargs, has_values)]
        if written and not (torch.is_grad_enabled() or any(map(self._places, written))):
            return op(*args, **kwargs)  # it updates other state, such as an average of the weights
        inputs = self._input(args), {key: self._input(x) for key, x in kwargs.items()}
        for tensor in written:
            for number in self._given.keys() & self._places(tensor).values():
                self._given[number] = self._given[number].clone()
        result = run_op(op, args, kwargs, signature.calls_others)
        results = result if isinstance(result, tuple | list) else (result,)
        source, numbers = users_line(frame), [self._add(x) for x in results]
        self.ops.append(_Op(op, *inputs, numbers, source, torch.is_grad_enabled()))
        if numbers and numbers[0] is not None and not (signature.is_view or signature.allocates):
            first = results[0]
            if first.dtype == torch.float16 and first.numel() <= _LARGEST_TOTAL:
                self._totals.append((source, first.detach().clone()))
        return result

    def findings(self, model: nn.Module) -> list[Finding]:
        """Traces the ops, forward and backward, on copies of their inputs."""
        values = {n: x.as_subclass(Tensor).clone() for n, x in self._given.items()}
        values = {n: x.requires_grad_(can_scan(x)).clone() for n, x in values.items()}

        def filled(value: Any) -> Any:
            if isinstance(value, _Input):
                tensor = values[value.number]
                return tensor if value.requires_grad else tensor.detach()
            if isinstance(value, torch.Generator):
                return value.clone_state()
            return [*map(filled, value)] if type(value) in (tuple, list) else value

        with tracing(model) as tracer:
            for op, args, kwargs, numbers, tracer.locator.recorded_line, grad_enabled in self.ops:
                with torch.set_grad_enabled(grad_enabled):
                    result = op(*filled(args), **{key: filled(x) for key, x in kwargs.items()})
                results = result if isinstance(result, tuple | list) else (result,)
                values |= {n: x for n, x in zip(numbers, results, strict=True) if n is not None}
            tracer.locator.recorded_line = None
            ends = [(values[number], seed) for number, seed in self._ends.items()]
            if ends:  # a metric that is only logged may well be 0 / 0
                tracer.consequences.count_only([tensor for tensor, _ in ends])
            if roots := [(x, seed) for x, seed in ends if x.requires_grad]:
                seeds = [torch.full_like(x, seed) for x, seed in roots]
                torch.autograd.backward([x for x, _ in roots], seeds)
        return tracer.report.findings

    def _places(self, tensor: Tensor) -> dict[Any, int]:
        return self._numbers.setdefault(tensor.untyped_storage(), {})

    def _number(self, tensor: Tensor) -> int | None:
        return self._places(tensor).get(_layout(tensor))

    def _add(self, value: Any) -> int | None:
        if not has_values(value):
            return None
        self._count += 1
        self._places(value)[_layout(value)] = self._count
        return self._count

    def _input(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return [*map(self._input, value)]
        if not isinstance(value, Tensor):
            return value
        if not has_values(value):
            self._count += 1
            self._given[number := self._count] = value.detach()
        elif (number := self._number(value) or 0) == 0:
            self._add(value)
            self._given[number := self._count] = value.detach()
        return _Input(number, value.requires_grad)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class LossRecorder(BackgroundMode):
    """Feeds `LossOps`. It is off in the model's forward and in backward, so they do not change."""

    def __init__(self) -> None:
        super().__init__()
        self.ops = LossOps()

    def take(self) -> LossOps:
        self.stop()
        ops, self.ops = self.ops, LossOps()
        return ops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(op), kwargs or {}
        if signature is None or signature.is_collective or signature.family in _NOT_RECORDED:
            return op(*args, **kwargs)
        if types or len(self.ops.ops) >= _MOST_OPS:  # such a subclass may need the other ranks
            return run_op(op, args, kwargs, signature.calls_others)
        return self.ops.run(op, signature, args, kwargs)
