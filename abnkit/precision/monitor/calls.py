"""Records each call of the model in a step, with all that a replay needs."""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from abnkit._pickles import pickled_stably
from abnkit._torch_private import in_backward, in_function_transform, is_compiled, never_compiled
from abnkit.precision._private import BUFFERS, flattened, tensor_tables
from abnkit.precision.monitor.loss_ops import LossOps, LossRecorder
from abnkit.precision.monitor.readings import highest_of, is_capturing
from abnkit.precision.stand_ins import RandomState, StandIns, snapshot
from abnkit.precision.trace.op_location import Source, users_line
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trees import map_tensors, tensors_of
from abnkit.precision.wrappers import callable_parts, unwrapped

MOST_CALLS, MOST_BYTES = 1024, 2**30  # of one step; then the oldest go
_LARGEST_COPIED_BUFFER = 2**20  # values; a larger one is a table or a quantised weight


class ModuleStates:
    """The modules as they were when a call began. Weights do not change within a step."""

    def __init__(self, modules: list[nn.Module], generators: Iterable[Any] = ()) -> None:
        self.attributes = {module: vars(module).copy() for module in modules}
        self.generators = [(generator, generator.get_state()) for generator in generators]
        groups = defaultdict(list)
        for attributes in self.attributes.values():
            if attributes[BUFFERS]:
                table = attributes[BUFFERS] = attributes[BUFFERS].copy()
                for buffer in filter(_is_small, table.values()):
                    groups[buffer.dtype, buffer.device].append(buffer)
        with torch.no_grad():  # one copy for each dtype, however many buffers there are
            self._groups = [(group, flattened(group)) for group in groups.values()]
        self.nbytes = sum(flat.nbytes for _, flat in self._groups)

    def buffers_by_id(self) -> dict[int, Tensor]:
        """Returns new tensors with the recorded values, by the ids of the originals."""
        return {
            id(buffer): part.view(buffer.shape).clone()
            for group, flat in self._groups
            if sum(sizes := [buffer.numel() for buffer in group]) == len(flat)
            for buffer, part in zip(group, flat.split(sizes), strict=True)
        }


@dataclass(eq=False)
class ModelCall:
    module: nn.Module
    batch: tuple[Any, Any]  # copies of the arguments and the keywords
    states: ModuleStates
    random_state: RandomState
    device: torch.device
    autocast: torch.dtype | None
    gradients: dict[int, Tensor] = field(default_factory=dict)  # by place among `outputs_in`
    trains: bool = True  # False if gradients were off
    source: Source | None = None  # the line that called the model
    highest: list[Tensor] = field(default_factory=list)  # value of each output, on its device
    nbytes: int = 0


def outputs_in(result: Any) -> list[Tensor]:
    return [*{id(x): x for x in tensors_of(result) if can_scan(x)}.values()]


@pickled_stably
class UncopiedHook:
    """A hook that does nothing in a copy or a pickle of the model."""

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    @never_compiled
    def __call__(self, *arguments: Any) -> Any:
        return None if self._hook is None else self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return UncopiedHook, ()


class CallRecorder:
    """Hooks only the outermost module, so that a converted or compiled model runs as before.

    A call that no optimizer step will follow goes to `on_inference`, and is not kept.
    """

    def __init__(
        self, model: nn.Module, on_inference: Callable[[ModelCall], None], trains: bool = True
    ) -> None:
        self.model, self.loss_recorder = unwrapped(model), LossRecorder()
        self.paused = self.saw_a_call = self.dropped_a_call = False
        self.calls: deque[ModelCall] = deque()
        self._on_inference, self._trains = on_inference, trains
        self._thread = threading.get_ident()
        self._running: list[tuple[ModelCall | None, bool]] = []  # and whether the loss had begun
        self._handles: list[RemovableHandle] = []
        self._outermost = callable_parts(
            model.module if isinstance(model, DistributedDataParallel) else model
        )
        self._hook(self._outermost)
        # `generate` calls the encoder directly. A hook inside compiled code would break its graph.
        has_encoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        if has_encoder and self._outermost == [self.model] and not is_compiled(self.model):
            self._hook([self.model.get_encoder()])  # type: ignore[operator]
        self.list_modules()

    def list_modules(self) -> None:
        """Runs only at a sample, since it is slow and a model seldom gains a module."""
        self._modules = list(self.model.modules())
        values = [value for module in self._modules for value in vars(module).values()]
        self._generators = [value for value in values if type(value) is torch.Generator]
        tables = (tensor_tables(module)[1] for module in self._modules)
        self._half_tables = [x for x in tables if any(map(_is_a_half_statistic, x.values()))]
        self._weight = next(self.model.parameters(), None)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self._weight is None else self._weight.device

    def take(self) -> tuple[list[ModelCall], LossOps]:
        calls = list(self.calls)
        self.calls.clear()
        self._running.clear()  # an interrupt skips the hook that ends a call
        return calls, self.loss_recorder.take()

    def hook_children(self) -> None:
        """Follows a model whose parts are called directly, as by a Lightning module's step."""
        children = (child for module in self._outermost for child in module.children())
        self._outermost = [part for child in children for part in callable_parts(child)]
        self._hook(self._outermost)

    def half_statistics(self) -> list[Tensor]:
        """Returns the float16 buffers, which may overflow while every output is finite."""
        buffers = (buffer for table in self._half_tables for buffer in table.values())
        return list(filter(_is_a_half_statistic, buffers))

    def close(self) -> None:
        self.loss_recorder.stop()
        for handle in self._handles:
            handle.remove()

    def _hook(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hook
                before, after = UncopiedHook(self._before), UncopiedHook(self._after)
                self._handles += [
                    module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
                    module.register_forward_hook(after, always_call=True),
                ]

    def is_idle(self) -> bool:
        """Tells whether to ignore what runs now.

        A replay swaps the model's tensors, which is not safe while another thread trains.
        """
        is_foreign = threading.get_ident() != self._thread and not torch.is_grad_enabled()
        return self.paused or is_foreign or in_backward() or is_capturing(self.device)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.is_idle():
            return
        was_recording = self.loss_recorder.stop()
        self._running.append((None, was_recording))
        if in_function_transform() or len(self._running) > 1:
            return
        inner, device, trains = unwrapped(module), self.device, torch.is_grad_enabled()
        kind, given = device.type, tensors_of((args, kwargs))
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        # A wrapper that spreads a batch over GPUs also moves it there.
        moves = inner is not module and any(
            vars(m).get("device_ids") for m in (module, *module.children())
        )
        copies = StandIns(lambda x: x.to(device if moves else x.device, copy=True))
        copies.of_tree(given)
        # The tensors in any other object, such as a key-value cache, are too large to copy.
        batch = snapshot((args, kwargs), lambda x: copies.get(id(x), x))
        states = ModuleStates(self._modules, self._generators)
        call = ModelCall(inner, batch, states, RandomState.now(device), device, autocast)
        call.trains, call.source = trains and self._trains, users_line(sys._getframe())
        call.nbytes = states.nbytes + sum(x.nbytes for x in given if has_values(x))
        self.loss_recorder.ops.note_model_inputs(given)
        self._running[0] = call, was_recording

    def _after(self, module: nn.Module, args: Any, result: Any) -> Any:
        if self.is_idle() or not self._running:
            return None
        call, records_loss = self._running.pop()
        if call is not None:
            outputs, self.saw_a_call = outputs_in(result), self.saw_a_call or call.trains
            call.highest = [*map(highest_of, outputs)]
            if call.trains:
                call.nbytes += sum(output.nbytes for output in outputs)
                self._keep(call)
                tapped = {id(x): _tapped(x, call.gradients, i) for i, x in enumerate(outputs)}
                result = map_tensors(result, lambda tensor: tapped.get(id(tensor), tensor))
                records_loss = records_loss or bool(outputs)
            else:
                self._on_inference(call)
        if records_loss and threading.get_ident() == self._thread:
            self.loss_recorder.start()
        return result

    def _keep(self, call: ModelCall) -> None:
        calls = self.calls
        calls.append(call)
        while len(calls) > 1 and (
            len(calls) > MOST_CALLS or sum(kept.nbytes for kept in calls) > MOST_BYTES
        ):
            calls.popleft()
            self.dropped_a_call = True
            self.loss_recorder.take()  # it holds the outputs of the dropped call


def _tapped(output: Tensor, gradients: dict[int, Tensor], place: int) -> Tensor:
    return output if output.grad_fn is None else _RecordGradient.apply(output, gradients, place)


class _RecordGradient(torch.autograd.Function):
    """Keeps an output's gradient. A hook would also see what the model's own loss adds to it."""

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


def _is_small(buffer: Any) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout is torch.strided
    return is_plain and buffer.numel() <= _LARGEST_COPIED_BUFFER


def _is_a_half_statistic(buffer: Any) -> bool:
    return _is_small(buffer) and buffer.dtype == torch.float16 and has_values(buffer)
