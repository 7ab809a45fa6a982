"""Records each call of the model in a step, with all that a replay needs."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from abnkit._pickles import pickled_stably
from abnkit._torch_private import in_backward, in_function_transform, is_compiled, never_compiled
from abnkit.precision._private import BUFFERS, flattened
from abnkit.precision.monitor.loss_ops import LossOps
from abnkit.precision.monitor.readings import highest_of, is_capturing
from abnkit.precision.stand_ins import RandomState, StandIns, snapshot
from abnkit.precision.trace.op_location import Source, caller_of
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trees import map_tensors, tensors_of
from abnkit.precision.wrappers import Tap, callable_parts, hook_call, unwrapped

MOST_CALLS, MOST_BYTES = 1024, 2**30  # Beyond these, a step's oldest calls are dropped.
_LARGEST_COPIED_BUFFER = 2**20  # A buffer with more values is a table or a quantised weight.


class ModuleStates:
    """Holds the modules as they were when a call began. Weights do not change within a step.

    `stateless` are modules that have nothing to record but their `training` flag.
    """

    def __init__(self, modules: list[nn.Module], stateless: Sequence[nn.Module] = ()) -> None:
        self._stateless, self._flags = stateless, [module.training for module in stateless]
        self._attributes = {module: vars(module).copy() for module in modules}
        groups = defaultdict(list)
        for attributes in self._attributes.values():
            table = attributes[BUFFERS] = attributes[BUFFERS].copy()
            for buffer in filter(_is_small, table.values()):
                groups[buffer.dtype, buffer.device].append(buffer)
        # One op copies all the buffers of a dtype, however many there are.
        self._groups = [(group, flattened(group).detach()) for group in groups.values()]
        self.nbytes = sum(flat.nbytes for _, flat in self._groups)

    def attributes(self) -> dict[nn.Module, dict[str, Any]]:
        flags = zip(self._stateless, self._flags, strict=True)
        return {m: vars(m) | {"training": flag} for m, flag in flags} | self._attributes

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
    batch: tuple[Any, Any]  # It holds copies of the arguments and the keywords.
    states: ModuleStates
    random_state: RandomState
    device: torch.device
    autocast: torch.dtype | None
    trains: bool  # It is False if no optimizer step will follow the call.
    # These are the outputs' gradients, by their index in `outputs_in`.
    gradients: dict[int, Tensor] = field(default_factory=dict)
    source: Source | None = None  # This line called the model.
    highest: list[Tensor] = field(default_factory=list)  # These are the outputs' maxima.
    nbytes: int = 0


def outputs_in(result: Any) -> list[Tensor]:
    return [*{id(x): x for x in tensors_of(result) if can_scan(x)}.values()]


@pickled_stably
class UncopiedHook:
    """Wraps a hook so that it does nothing in a copy or a pickle of the model."""

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    @never_compiled
    def __call__(self, *arguments: Any) -> Any:
        return None if self._hook is None else self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return UncopiedHook, ()


class CallRecorder:
    """Hooks only the outermost module, so that a converted or compiled model runs as before.

    A call that no optimizer step will follow goes to `on_inference`, with the ops before it.
    """

    def __init__(self, model: nn.Module, on_inference: Callable[..., None], trains: bool) -> None:
        self.model, self._on_inference, self._trains = unwrapped(model), on_inference, trains
        self.records_loss = True
        self.paused = self.saw_a_call = self.dropped_a_call = False
        self.traced: set[object] = set()  # The overflows at these places have been looked into.
        self.calls: list[ModelCall] = []
        self._loss_ops = LossOps(True, self.traced)
        self._validation: LossOps | None = None
        self._thread = threading.get_ident()
        self._running: list[tuple[ModelCall | None, LossOps | None]] = []
        self._handles: list[RemovableHandle] = []
        outer = model.module if isinstance(model, DistributedDataParallel) else model
        self._outermost = self._hook(callable_parts(outer))
        # `generate` calls the encoder directly. A hook inside compiled code would break its graph.
        has_encoder = getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)
        if has_encoder and self._outermost == [self.model] and not is_compiled(self.model):
            self._hook([self.model.get_encoder()])  # type: ignore[operator]
        self.list_modules()

    def list_modules(self) -> None:
        """Looks for the model's modules. That is slow, so it is repeated only at each sample."""
        modules = list(self.model.modules())
        self._stateless = list(filter(_is_stateless, modules))
        self._modules = [module for module in modules if not _is_stateless(module)]
        values = [value for module in modules for value in vars(module).values()]
        self._generators = [value for value in values if type(value) is torch.Generator]
        tables = (vars(module)[BUFFERS] for module in self._modules)
        self._half_tables = [x for x in tables if any(map(_is_a_half_statistic, x.values()))]
        self._weight = next(self.model.parameters(), None)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self._weight is None else self._weight.device

    def half_statistics(self) -> list[Tensor]:
        """Returns each float16 buffer's maximum, which may overflow while outputs are finite."""
        buffers = (buffer for table in self._half_tables for buffer in table.values())
        return [*map(highest_of, filter(_is_a_half_statistic, buffers))]

    def take(self) -> tuple[list[ModelCall], LossOps]:
        """Ends the step, and returns what it has recorded."""
        self._stop_recording()
        self._end_validation([])
        self._running.clear()  # An interrupt skips the hook that ends a call.
        recorded = self.calls, self._loss_ops
        self.calls, self._loss_ops = [], LossOps(True, self.traced)
        return recorded

    @never_compiled
    def run_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Starts to read forward's results, which a GPU then has ready long before the update."""
        (losses, _, retains_graph, *_), ops = args, self._loss_ops
        is_last = kwargs.get("accumulate_grad", False)  # It is false for `torch.autograd.grad`.
        was_recording = self._stop_recording() is ops
        if self.calls and (is_last or was_recording) and not self._is_idle():
            ops.note_losses(losses, caller_of(sys._getframe())[0])
            ops.reading.waiting += self.half_statistics()
            ops.reading.start()
        result = backward(*args, **kwargs)
        # A gradient penalty or a second loss may still come.
        may_go_on = retains_graph or not (is_last and all(call.gradients for call in self.calls))
        if was_recording and may_go_on:
            ops.is_selective |= is_last
            ops.start()
        return result

    def hook_children(self) -> None:
        """Follows a model whose parts are called directly, as by a Lightning module's step."""
        children = (child for module in self._outermost for child in module.children())
        self._outermost = self._hook([part for x in children for part in callable_parts(x)])

    def close(self) -> None:
        self._stop_recording()
        for handle in self._handles:
            handle.remove()

    def _hook(self, modules: list[nn.Module]) -> list[nn.Module]:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # A scripted module takes no hook.
                self._handles += hook_call(module, *map(UncopiedHook, (self._before, self._after)))
        return modules

    def _is_idle(self) -> bool:
        # A replay swaps the model's tensors, which is not safe while another thread trains.
        is_foreign = threading.get_ident() != self._thread and not torch.is_grad_enabled()
        return self.paused or is_foreign or in_backward() or is_capturing(self.device)

    def _stop_recording(self) -> LossOps | None:
        return next((ops for ops in (self._loss_ops, self._validation) if ops and ops.stop()), None)

    def _end_validation(self, calls: list[ModelCall]) -> None:
        ops, self._validation = self._validation, None
        if calls or ops:
            self._on_inference(calls, ops or LossOps(False, self.traced))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_idle():
            return
        self._running.append((None, ops := self._stop_recording()))
        if in_function_transform() or len(self._running) > 1:
            return
        inner, device, given = unwrapped(module), self.device, tensors_of([*args, *kwargs.values()])
        kind, trains = device.type, self._trains and torch.is_grad_enabled()
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        # A wrapper that spreads a batch over GPUs also moves it there.
        wrappers = () if inner is module else (module, *module.children())
        moves = any(vars(wrapper).get("device_ids") for wrapper in wrappers)
        copies = StandIns(lambda x: x.to(device if moves else x.device, copy=True))
        copies.of_tree(given)
        # The tensors in any other object, such as a key-value cache, are too large to copy.
        batch = snapshot((args, kwargs), lambda x: copies.get(id(x), x))
        states = ModuleStates(self._modules, self._stateless)
        draws = RandomState.now(device, self._generators)
        call = ModelCall(inner, batch, states, draws, device, autocast, trains)
        call.source = caller_of(sys._getframe())[0]
        call.nbytes = states.nbytes + sum(x.nbytes for x in given if has_values(x))
        if ops is not None:
            ops.note_model_inputs(given)
        self._running[0] = call, ops

    def _after(self, module: nn.Module, args: Any, result: Any) -> Any:
        if self._is_idle() or not self._running:
            return None
        call, ops = self._running.pop()
        if call is not None:
            outputs = outputs_in(result)
            call.highest = [*map(highest_of, outputs)]
            self._end_validation([] if call.trains else [call])
            if call.trains:
                call.nbytes += sum(output.nbytes for output in outputs)
                self._keep(call)
                ops = self._loss_ops if self.records_loss else None
                taps = {id(x): _tapped(x, call.gradients, i) for i, x in enumerate(outputs)}
                result = map_tensors(result, lambda tensor: taps.get(id(tensor), tensor))
            elif self._trains and ops is not self._loss_ops:  # Validation has begun or goes on.
                ops = self._validation = LossOps(False, self.traced)
                ops.note_outputs(outputs)
        if ops is not None and threading.get_ident() == self._thread:
            ops.start()
        return result

    def _keep(self, call: ModelCall) -> None:
        calls, added, self.saw_a_call = self.calls, [call], True
        calls.append(call)
        while calls[1:] and (len(calls) > MOST_CALLS or sum(x.nbytes for x in calls) > MOST_BYTES):
            # The recorded loss ops hold the dropped call's outputs, so they are dropped too.
            del calls[0]
            self._loss_ops, added, self.dropped_a_call = LossOps(True, self.traced), calls, True
        self._loss_ops.reading.waiting += [x for kept in added for x in kept.highest]
        self._loss_ops.is_selective = False


def _tapped(output: Tensor, gradients: dict[int, Tensor], place: int) -> Tensor:
    def keep(gradient: Tensor) -> Tensor:
        gradients.update({place: gradient.detach()} if has_values(gradient) else {})
        return gradient

    # The output is detached, because autograd forbids overwriting a view that a custom function has
    # returned.
    return output if output.grad_fn is None else Tap.apply(output, Tensor.detach, keep)


def _is_stateless(module: nn.Module) -> bool:
    is_stock = type(module).__module__.startswith("torch.nn.modules.")
    return is_stock and not (vars(module)[BUFFERS] or "forward" in vars(module))


def _is_small(buffer: Any) -> bool:
    is_plain = type(buffer) is Tensor and buffer.layout is torch.strided
    return is_plain and buffer.numel() <= _LARGEST_COPIED_BUFFER


def _is_a_half_statistic(buffer: Any) -> bool:
    return _is_small(buffer) and buffer.dtype == torch.float16 and has_values(buffer)
