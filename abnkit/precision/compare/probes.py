"""Watches the tensors that enter and leave each module, and their gradients.

A float32 run records them all, as the reference. A run in a narrower format measures its distance
from them. At a module's inputs, that distance is the error that the module inherits. A `forced` run
continues from the reference's values, so each error that it finds was added by the last module.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from abnkit._torch_private import in_backward, version
from abnkit.precision.trees import map_tensors, tensors_of
from abnkit.precision.wrappers import Tap

Direction = Literal["forward", "backward"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")
# A key holds the module, the number of its call, whether the tensor is an input, and its index.
Key = tuple[str, int, bool, int]
Errors = dict[tuple[str, Direction], float]
_MASK = 1e30  # A value of this size is a mask, which changes with the dtype.


@dataclass
class _Frame:
    module: str
    call: int
    # Each entry holds an input, the copy that the module gets, and the version of that copy.
    copies: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)


class Probes:
    def __init__(self, reference: "Probes | None" = None, forced: bool = False) -> None:
        self.values: dict[tuple[Key, Direction], Tensor] = {}  # Only the reference fills it.
        self.calls: dict[str, list[float]] = defaultdict(list)  # Each call has a checksum.
        self.inherited: Errors = {}
        self.added: Errors = {}
        self._reference, self._forced = reference, forced
        self._running: list[_Frame] = []
        # These modules were given a value that their dtype cannot hold, so they add no error.
        self._given_overflow: set[tuple[str | None, Direction]] = set()

    def watch(self, model: nn.Module, loss_scale: float) -> None:
        """Hooks every module. The hooks go when the model's attributes are put back."""
        self._loss_scale = loss_scale
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)

    def note_added(self, module: str | None, direction: Direction, error: float) -> None:
        if module is not None and (module, direction) not in self._given_overflow:
            self.added[module, direction] = max(self.added.get((module, direction), 0), error)

    def probe(self, key: Key, caller: str | None, direction: Direction, value: Tensor) -> Tensor:
        """Records or measures a tensor, and returns the values that the run continues with."""
        value = value.clone() if direction == "forward" else value  # The module may overwrite it.
        if self._reference is None:
            self.values[key, direction] = value.detach().clone()
            return value
        right = self._reference.values.get((key, direction))
        if right is None or right.shape != value.shape:  # The runs have taken different branches.
            return value
        right = right * self._loss_scale if direction == "backward" else right
        error, module = error_of([(value, right)]), key[0]
        is_incoming = key[2] == (direction == "forward")
        sender, receiver = (caller, module) if is_incoming else (module, caller)
        if not self._forced:
            if is_incoming:
                known = self.inherited.get((module, direction), 0)
                self.inherited[module, direction] = max(known, error)
            return value
        self.note_added(sender, direction, error)
        forced = torch.empty_like(value).copy_(torch.where(is_ordinary(right), right, value))
        if error == math.inf and error_of([(forced, right)]) == math.inf:
            self._given_overflow.add((receiver, direction))
        return forced

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        caller = self._running[-1].module if self._running else None
        frame = _Frame(name, self._number(name, tensors_of((args, kwargs))))
        self._running.append(frame)
        return self._probe_all((args, kwargs), frame, caller, True)

    def _leave(self, _: nn.Module, args: Any, output: Any) -> Any:
        frame = self._running.pop()
        for given, copy, before in frame.copies:
            # If the module wrote to its copy of an input and did not return it, the caller may rely
            # on that write.
            if version(copy) != before and not any(copy is x for x in tensors_of(output)):
                given.copy_(copy)
        caller = self._running[-1].module if self._running else None
        probed = self._probe_all(output, frame, caller, False)
        for given, copy, before in frame.copies:
            if copy is output and version(copy) != before:
                return given.copy_(probed)
        return probed

    def _number(self, name: str, inputs: list[Tensor]) -> int:
        """Numbers this call of the module.

        When a checkpoint repeats a call, the checksum of its input finds the original number.
        """
        first = next((x.detach() for x in inputs if _is_watched(x)), None)
        checksum = 0.0 if first is None else float(first.float().nan_to_num(0, 0, 0).sum())
        calls = self.calls[name]
        if in_backward() and calls:
            return min(range(len(calls)), key=lambda call: abs(calls[call] - checksum))
        calls.append(checksum)
        return len(calls) - 1

    def _probe_all(self, tree: Any, frame: _Frame, caller: str | None, is_input: bool) -> Any:
        done: dict[int, Tensor] = {}

        def probe(tensor: Tensor) -> Tensor:
            if _is_watched(tensor) and id(tensor) not in done:
                key = (frame.module, frame.call, is_input, len(done))
                probes = [partial(self.probe, key, caller, way) for way in DIRECTIONS]
                copy = done[id(tensor)] = Tap.apply(tensor, *probes)
                if is_input:
                    frame.copies.append((tensor, copy, version(copy)))
            return done.get(id(tensor), tensor)

        return map_tensors(tree, probe)


def _is_watched(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested


def is_ordinary(reference: Tensor) -> Tensor:
    return reference.abs() < _MASK


def error_of(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Returns the relative L2 error of all pairs as one vector, or infinity if any is NaN."""
    error = size = 0.0
    for value, reference in pairs:
        if (square := _square(reference)) < _MASK:  # It holds no mask.
            error, size = error + _square(value.detach() - reference), size + square
            continue
        ordinary = is_ordinary(reference)
        difference = torch.where(ordinary, value.detach().to(reference.dtype) - reference, 0)
        error += _square(difference)
        size += _square(torch.where(ordinary, reference, 0))
    if not math.isfinite(error):
        return math.inf
    return math.sqrt(error / size) if size else float(error > 0)


def _square(tensor: Tensor) -> float:
    square = float(torch.linalg.vector_norm(tensor)) ** 2
    if square == math.inf or (square < 1e-30 and tensor.any()):  # Float32 was too narrow.
        square = float(torch.linalg.vector_norm(tensor.cpu().double())) ** 2
    return square
