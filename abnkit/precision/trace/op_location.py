"""Finds an op's module, phase and source line. It puts no hook on the model."""

import linecache
import os
import threading
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from abnkit.precision import _private as private

Phase = Literal["forward", "backward", "optimizer"]

_TORCH, _ABNKIT = Path(torch.__file__).parent, Path(__file__).parents[2]
_MOST_NODES = 500_000


class Source(NamedTuple):
    file: str
    line: int

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        path = Path(self.file)
        if path.parent.name.startswith("ipykernel_"):
            return f"notebook cell, line {self.line}"
        for root in (Path.cwd(), _ABNKIT.parent):
            if path.is_relative_to(root):
                return f"{path.relative_to(root)}:{self.line}"
        return f"{path}:{self.line}"


class OpLocation(NamedTuple):
    module: str | None  # It is None outside the model.
    source: Source | None
    phase: Phase = "forward"
    node: str | None = None  # In backward, this names the running autograd node.
    recomputing: bool = False
    in_abnkit: bool = False  # One of abnkit's layers has called this PyTorch op.
    in_scaler: bool = False


# A source file has the role of the first of these paths that contains it. Any other file is the
# user's.
_ROLES = {
    _TORCH / "optim": "optimizer",
    _TORCH / "nn/utils/clip_grad.py": "optimizer",
    _TORCH / "amp/grad_scaler.py": "scaler",
    _TORCH / "utils/checkpoint.py": "checkpoint",
    _TORCH: "library",
    _ABNKIT / "precision/stepper.py": "optimizer",
    _ABNKIT / "precision/monitor/replay.py": "replay",
    _ABNKIT / "precision/monitor/loss_ops.py": "replay",
    **{_ABNKIT / name: "layer" for name in ("functional", "ops", "sync")},
    _ABNKIT / "lab": "user",
    _ABNKIT: "library",
}


@cache
def _role_of(file: str) -> str:
    path = Path(file)
    in_python = path.parent == Path(os.__file__).parent or file.startswith("<frozen")
    roles = (role for prefix, role in _ROLES.items() if path.is_relative_to(prefix))
    return next(roles, "library" if in_python else "user")


def caller_of(frame: FrameType | None) -> tuple[Source | None, bool]:
    """Returns the innermost line outside torch and abnkit, and whether it called a `GradScaler`."""
    in_scaler = False
    while frame is not None and (role := _role_of(frame.f_code.co_filename)) != "user":
        frame, in_scaler = frame.f_back, in_scaler or role == "scaler"
    return frame and Source(frame.f_code.co_filename, frame.f_lineno), in_scaler


def nodes_from(roots: list[Any]) -> list[Any]:
    """Returns these autograd nodes, and all the nodes that backward would run after them."""
    nodes = [*set(roots) - {None}]
    seen = {None, *nodes}
    for node in nodes:  # The list grows during the loop.
        new = {later for later, _ in node.next_functions} - seen
        seen |= new
        nodes += new
    return nodes


class Locator:
    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._owners = {id(p): name.rpartition(".")[0] for name, p in model.named_parameters()}
        self.thread = threading.get_ident()
        # These map the number of an autograd node to the op that made it. On a GPU, backward has a
        # thread of its own, which numbers the nodes separately when a checkpoint recomputes.
        self._made: dict[int, OpLocation] = {}
        self._made_in_backward: dict[tuple[int, int], tuple[OpLocation, int]] = {}
        self._numbered = private.next_node_number()
        self._changed_a_view: OpLocation | None = None
        self.recorded_line: Source | None = None  # The monitor sets it for an op that it replays.

    def owner_of(self, parameter: object) -> str | None:
        return self._owners.get(id(parameter))

    def module_among(self, modules: Iterable[nn.Module]) -> str | None:
        """Returns the name of the first of these modules that belongs to the model."""
        return next((self._names[m] for m in modules if m in self._names), None)

    def locate(
        self, frames: Iterable[tuple[FrameType, int]], modules: Iterable[nn.Module], node: Any
    ) -> OpLocation:
        """Locates an op by its frames and modules, innermost first, and its autograd node."""
        module = self.module_among(modules)
        source, roles = None, set()
        for frame, line in frames:
            code = frame.f_code
            if code is private.RUN_BACKWARD:
                break
            role = _role_of(code.co_filename)
            if role == "replay":  # The frames above the monitor's are no part of the step.
                source = source or self.recorded_line
                break
            if role != "user":
                if role != "layer" or source is None:
                    roles.add(role)
            elif source is None:
                source = Source(code.co_filename, line)
                if module is not None:
                    break

        in_abnkit, in_scaler = "layer" in roles, "scaler" in roles
        if node is None:
            stepping = module is None and (in_scaler or "optimizer" in roles)
            phase: Phase = "optimizer" if stepping else "forward"
            return OpLocation(module, source, phase, None, False, in_abnkit, in_scaler)
        origin = self.origin_of(node)
        source = source or origin.source
        if module is not None or "checkpoint" in roles:
            module = origin.module if module is None else module
            return OpLocation(module, source, "forward", None, True, in_abnkit)
        return OpLocation(origin.module, source, "backward", node.name(), False, in_abnkit)

    def origin_of(self, node: Any) -> OpLocation:
        """Returns the location of the forward op that made this node."""
        number = private.node_number(node)
        if made := self._made_in_backward.get((threading.get_ident(), number)):
            location, made_during = made
            if made_during != private.current_backward_pass():
                return location
        if number in self._made:
            return self._made[number]
        return OpLocation(self.owner_of(getattr(node, "variable", None)), None)

    def note_new_nodes(self, location: OpLocation, changes_a_view: bool) -> None:
        """Assigns new autograd nodes to this op. Autograd numbers them before the op runs."""
        count, thread = private.next_node_number(), threading.get_ident()
        if thread != self.thread:
            made = (location, private.current_backward_pass())
            self._made_in_backward.setdefault((thread, count - 1), made)
            return
        self._made_in_backward.clear()
        for number in range(self._numbered, count):
            # The nodes of an in-place op on a view are made after it.
            late = self._changed_a_view if number < count - 1 else None
            self._made[number] = late or location
        self._numbered, self._changed_a_view = count, location if changes_a_view else None
        if len(self._made) > _MOST_NODES:
            self._made = dict(islice(self._made.items(), _MOST_NODES // 2, None))
