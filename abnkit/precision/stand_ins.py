"""Runs a step on a model, and leaves no trace on the model or on the random generators.

The model's tensors are swapped for stand-ins. A deep copy of the model would lose its compiled
code, fail on some models, and leave closures pointing at the original.
"""

import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abnkit.precision._private import tensor_tables
from abnkit.precision.casting import BOUNDARY, REGION
from abnkit.precision.trees import map_tensors

_CONTAINERS = (dict, list, set)
_PLAIN = frozenset((type(None), bool, int, float, str))


class StandIns(dict[int, Tensor]):
    """Holds the tensor that replaces each of a model's, by the id of the original."""

    def __init__(self, values: Callable[[Tensor], Tensor] = Tensor.clone) -> None:
        self._values = values

    def of(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return value
        if id(value) not in self:
            new = self._values(value.detach())
            if isinstance(value, nn.Parameter):
                new = nn.Parameter(new, value.requires_grad)
            self[id(value)] = new.requires_grad_(value.requires_grad)
        return self[id(value)]

    def of_tree(self, tree: Any) -> Any:
        return map_tensors(tree, self.of)


@contextmanager
def standing_in(
    modules: dict[nn.Module, dict[str, Any]], stand_ins: StandIns, shared: str | None = None
) -> Iterator[None]:
    """Gives the modules copies of their attributes, with stand-in tensors, until the block ends.

    A container whose name includes `shared` is not copied, so that changes to it last.
    """
    # The hooks of a policy and of `keep_float32` hold dtypes, which a cast changes.
    helpers = [x for m in modules for key, x in vars(m).items() if key in (BOUNDARY, REGION)]
    before = [(owner, vars(owner).copy()) for owner in (*modules, *helpers)]
    try:
        for module, attributes in modules.items():
            own = attributes.copy()
            for name, value in attributes.items():
                if isinstance(value, _CONTAINERS) and not (shared and shared in name):
                    own[name] = value.copy() if type(value) in _CONTAINERS else copy.copy(value)
                elif type(value) not in _PLAIN:
                    own[name] = stand_ins.of(value)
            vars(module).clear()
            vars(module).update(own)
            for table in tensor_tables(module):
                table.update({name: stand_ins.of(value) for name, value in table.items()})
        yield
    finally:
        for owner, attributes in before:
            vars(owner).clear()
            vars(owner).update(attributes)


def attributes_of(model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    return {module: vars(module) for module in model.modules()}


def snapshot(value: Any, change: Callable[[Tensor], Tensor], depth: int = 8) -> Any:
    """Copies arguments, including objects that a call may edit, such as a key-value cache."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in _PLAIN or callable(value) or not depth:
        return value
    if type(value) in (tuple, list):
        return type(value)(snapshot(item, change, depth - 1) for item in value)
    if type(value) is dict:
        return {key: snapshot(item, change, depth - 1) for key, item in value.items()}
    if isinstance(value, (tuple, *_CONTAINERS)) or not getattr(value, "__dict__", None):
        return map_tensors(value, change)
    with suppress(TypeError, copy.Error):  # An open file, for example, cannot be copied.
        if (twin := copy.copy(value)) is not value:
            vars(twin).update(snapshot(vars(value), change, depth - 1))
        return twin
    return value


class RandomState(NamedTuple):
    """Holds the states of the global generators, and of any generators that the model owns."""

    cpu: Tensor
    cuda: Tensor | None
    python: Any
    numpy: Any
    own: Iterable[tuple[torch.Generator, Tensor]] = ()

    @classmethod
    def now(cls, device: torch.device, own: Iterable[torch.Generator] = ()) -> "RandomState":
        """Reads the states. It does not wait for a GPU, whose generator is held on the host."""
        cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        states = [(generator, generator.get_state()) for generator in own]
        return cls(torch.get_rng_state(), cuda, random.getstate(), np.random.get_state(), states)

    def set_on_the_host(self) -> None:
        torch.set_rng_state(self.cpu)
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for generator, state in self.own:
            generator.set_state(state)


@contextmanager
def leaving_no_trace(
    device: torch.device,
    model: nn.Module | dict[nn.Module, dict[str, Any]],
    stand_ins: StandIns,
    draws: RandomState | None = None,
) -> Iterator[None]:
    """Runs the block on stand-ins, and draws its random numbers from `draws` if that is given.

    `model` may also be the attributes that each of its modules had at an earlier time.
    Gradients are on in the block, and the caller's autocast, compiler and warnings are off.
    """
    present = RandomState.now(device, dict(draws.own) if draws else ())
    draws, modules = draws or present, model if isinstance(model, dict) else attributes_of(model)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(without_autocast(device.type))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(standing_in(modules, stand_ins))
        stack.callback(present.set_on_the_host)
        draws.set_on_the_host()
        if draws.cuda is not None and device.type == "cuda":
            # `set_state` on the default generator would reseed the dropout of cuDNN's RNNs.
            index = torch.cuda.current_device() if device.index is None else device.index
            default = torch.cuda.default_generators[index]
            stack.callback(default.graphsafe_set_state, default.graphsafe_get_state())
            default.graphsafe_set_state(torch.Generator(device).set_state(draws.cuda))
        yield


def without_autocast(device_type: str) -> AbstractContextManager[object]:
    is_available = torch.amp.is_autocast_available(device_type)
    return torch.autocast(device_type, enabled=False) if is_available else nullcontext()


@contextmanager
def overridden(owners: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of each owner until the block ends."""
    with ExitStack() as stack:
        for owner in owners:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
