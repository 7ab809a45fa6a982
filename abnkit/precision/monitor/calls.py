"""Records each call of the model in a step, with all that a replay needs."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from abnkit._pickles import pickled_stably
from abnkit._torch_private import in_backward, in_function_transform, never_compiled
from abnkit.precision._private import flattened, tensor_tables
from abnkit.precision.random_state import RandomState
from abnkit.precision.trace.op_location import Source, users_line
from abnkit.precision.trace.scans import can_scan, has_values, in_memory_order
from abnkit.precision.trees import map_tensors, tensors_of
from abnkit.precision.wrappers import callable_parts, unwrapped

MOST_CALLS, MOST_BYTES = 1024, 2**30  # of one step; then the oldest go
_LARGEST_COPIED_BUFFER = 2**20  # values; a larger one is a table or a quantised weight


class BufferCopies:
    """One copy for each dtype, however many buffers there are."""

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        groups = defaultdict(list)
        for buffer in buffers:
            plain = type(buffer) is Tensor and buffer.layout is torch.strided
            if plain and buffer.numel() <= _LARGEST_COPIED_BUFFER:
                groups[buffer.dtype, buffer.device].append(buffer)
        with torch.no_grad():
            self._groups = [(group, flattened(group)) for group in groups.values()]
        self.nbytes = sum(flat.nbytes for _, flat in self._groups)

    def by_id(self) -> dict[int, Tensor]:
        """New tensors with the recorded values, by the ids of the originals."""
        return {
            id(buffer): part.view(buffer.shape).clone()
            for group, flat in self._groups
            if sum(sizes := [buffer.numel() for buffer in group]) == len(flat)
            for buffer, part in zip(group, flat.split(sizes), strict=True)
        }


@dataclass
class ModuleStates:
    """The modules as they were when a call began. Weights do not change within a step."""

    attributes: dict[nn.Module, dict[str, Any]]
    buffers: dict[nn.Module, dict[str, Any]]
    copies: BufferCopies
    generators: list[tuple[torch.Generator, Tensor]]

    @classmethod
    def now(
        cls, modules: list[nn.Module], generators: Iterable[torch.Generator] = ()
    ) -> "ModuleStates":
        buffers = {m: table.copy() for m in modules if (table := tensor_tables(m)[1])}
        return cls(
            {module: vars(module).copy() for module in modules},
            buffers,
            BufferCopies(buffer for table in buffers.values() for buffer in table.values()),
            [(generator, generator.get_state()) for generator in generators],
        )


@dataclass
class ModelCall:
    module: nn.Module
    batch: tuple[Any, Any]  # copies of the arguments and the keywords
    states: ModuleStates
    random_state: RandomState
    device: torch.device
    autocast: torch.dtype | None
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by place among `outputs_in`
    source: Source | None = None  # the line that called the model
    highest: list[Tensor] = field(default_factory=list)  # value of each output, on its device
    nbytes: int = 0


def outputs_in(result: Any) -> list[Tensor]:
    return [*{id(x): x for x in tensors_of(result) if can_scan(x)}.values()]


def own_copies(batch: Any, device: torch.device | None = None) -> Any:
    """A tensor that appears twice stays one tensor."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            values = tensor.detach().to(device or tensor.device, copy=True)
            copies[id(tensor)] = values.requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(batch, copy)


def highest_of(tensor: Tensor) -> Tensor:
    """NaN if any value is. It passes over -inf, with which logits are masked."""
    return in_memory_order(tensor.detach()).amax()


@pickled_stably
class Relay:
    """A hook that does nothing in a copy or a pickle of the model."""

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    @never_compiled
    def __call__(self, *arguments: Any) -> Any:
        return None if self._hook is None else self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Relay, ()


class CallRecorder:
    """It hooks only the outermost module, so a converted or compiled model runs as before."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        self.paused = self.saw_a_call = self.dropped_a_call = False
        self._calls: deque[ModelCall] = deque()
        self._running: list[ModelCall | None] = []
        self._handles: list[RemovableHandle] = []
        self._outermost = callable_parts(
            model.module if isinstance(model, DistributedDataParallel) else model
        )
        self._hook(self._outermost)
        self.survey()

    def survey(self) -> None:
        """Too slow for every step, and a model seldom gains a module."""
        self._modules = list(self.model.modules())
        values = [value for module in self._modules for value in vars(module).values()]
        self._generators = [value for value in values if type(value) is torch.Generator]
        self._half_tables = [
            table
            for module in self._modules
            if any(map(_is_a_half_statistic, (table := tensor_tables(module)[1]).values()))
        ]
        self._weight = next(self.model.parameters(), None)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def take(self) -> list[ModelCall]:
        calls = list(self._calls)
        self._calls.clear()
        self._running.clear()  # an interrupt skips the hook that ends a call
        return calls

    def look_deeper(self) -> None:
        """For a model whose parts are called directly, as by a Lightning module's step."""
        children = (child for module in self._outermost for child in module.children())
        self._outermost = [part for child in children for part in callable_parts(child)]
        self._hook(self._outermost)

    def half_statistics(self) -> list[Tensor]:
        """They may overflow while every output and gradient is finite."""
        buffers = (buffer for table in self._half_tables for buffer in table.values())
        return list(filter(_is_a_half_statistic, buffers))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hook
                before, after = Relay(self._before), Relay(self._after)
                self._handles += [
                    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
                    module.register_forward_hook(after, always_call=True),
                ]

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.paused:
            return
        trains = torch.is_grad_enabled() and not (in_backward() or in_function_transform())
        self._running.append(None)
        if not trains or len(self._running) > 1:
            return
        inner = unwrapped(module)
        device = torch.device("cpu") if self._weight is None else self._weight.device
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        # A wrapper that spreads a batch over GPUs also moves it there.
        moves = inner is not module and any(
            vars(m).get("device_ids") for m in (module, *module.children())
        )
        batch = own_copies((args, kwargs), device if moves else None)
        states = ModuleStates.now(self._modules, self._generators)
        call = ModelCall(inner, batch, states, RandomState.now(device), device, autocast)
        self._running[0], call.source = call, users_line(sys._getframe())

    def _after(self, module: nn.Module, args: Any, result: Any) -> Any:
        if self.paused or not self._running or (call := self._running.pop()) is None:
            return None
        outputs = outputs_in(result)
        call.highest = [*map(highest_of, outputs)]
        held = filter(has_values, (*tensors_of(call.batch), *outputs))
        call.nbytes = call.states.copies.nbytes + sum(tensor.nbytes for tensor in held)
        self._keep(call)
        tapped = {
            id(output): _Tap.apply(output, call.gradients, place)
            for place, output in enumerate(outputs)
            if output.grad_fn is not None and type(output) is Tensor
        }
        return map_tensors(result, lambda tensor: tapped.get(id(tensor), tensor))

    def _keep(self, call: ModelCall) -> None:
        calls, self.saw_a_call = self._calls, True
        calls.append(call)
        while len(calls) > 1 and (
            len(calls) > MOST_CALLS or sum(kept.nbytes for kept in calls) > MOST_BYTES
        ):
            calls.popleft()
            self.dropped_a_call = True


class _Tap(torch.autograd.Function):
    """A hook on an output would also see what flows to it from the model's own loss."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradients: dict[int, Tensor], place: int) -> Tensor:
        ctx.gradients, ctx.place = gradients, place
        ctx.set_materialize_grads(False)
        return output.detach()  # no view, so that the caller may still write over it

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if has_values(grad):
            ctx.gradients[ctx.place] = grad.detach()
        return grad, None, None


def _is_a_half_statistic(buffer: Tensor | None) -> bool:
    is_half = has_values(buffer) and buffer.dtype == torch.float16
    return is_half and buffer is not None and buffer.numel() <= _LARGEST_COPIED_BUFFER
