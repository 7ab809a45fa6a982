"""Measures the memory of one training step of any model."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abnkit._module_stack import tracking_modules
from abnkit.memory._private import has_compiled_parts
from abnkit.memory.allocator import allocator_timeline
from abnkit.memory.report import LayerMemory, MemoryReport, OpMemory
from abnkit.memory.step import OPTIMIZERS, OptimizerChoice, Precision, Step, mean_of_outputs
from abnkit.memory.timeline import Moment, build_timeline
from abnkit.memory.tracker import BlockOwners, HeldBlock, StorageTracker
from abnkit.memory.trees import storage_bytes, tensors_in
from abnkit.nn import DataParallel
from abnkit.precision import Policy, Stepper

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def profile_memory(
    model: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    precision: Precision = None,
    optimizer: OptimizerChoice = None,
) -> MemoryReport:
    """Runs a training step on copies of the model's tensors, and reports where its memory goes.

    The model, its statistics and gradients, the inputs, the optimizer and the random generators
    are left as they were. The meta device allocates no activations, so any size can be tried there.

    Args:
        inputs, kwargs: for `model(*inputs, **kwargs)`.
        loss: takes the model's output and returns one number. By default, the outputs' mean.
        precision: torch.float16 or torch.bfloat16 for autocast; torch.float32 or torch.float64
            to cast the model and inputs; or an `abnkit.precision.Policy`.
        optimizer: counts its state and its step. An optimizer of this model, a function or class
            that makes one from parameters, "sgd" (with momentum), "adam" or "adamw".
    """
    if isinstance(optimizer, str):
        optimizer = optimizer.strip().lower()
    check_step("profile_memory", model, loss, precision)
    _check_optimizer(optimizer)
    return profile_step(
        Step(model, inputs, kwargs or {}, loss or mean_of_outputs, precision, optimizer)
    )


def profile_step(step: Step) -> MemoryReport:
    # The wrapper would wait for other ranks, or run its replicas on threads that are not watched.
    while isinstance(step.model, DistributedDataParallel | nn.DataParallel | DataParallel):
        step = replace(step, model=step.model.module)
    compiled = has_compiled_parts(step.model)
    # The hooks that track modules would make torch.compile compile different code.
    with nullcontext() if compiled else tracking_modules():
        report = _tracked_report(step, see_ops=not compiled)
    allocated = allocator_timeline(step)
    if allocated is not None:
        report = replace(report, allocator_peak_bytes=_peak(allocated))
    if not compiled:
        return report
    if allocated is None:
        raise ValueError(
            "profile_memory: only the allocator sees a compiled model's memory, so it needs a "
            "real device, with no other profiler running"
        )
    updates = [moment for moment in report.timeline if moment.phase == "optimizer"]
    timeline = allocated + updates
    return replace(report, peak_bytes=_peak(timeline), timeline=tuple(timeline))


def check_step(caller: str, model: object, loss: object, precision: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module, got {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(f"{caller}: the model has lazy layers. Run it once to size them")
    if loss is not None and not callable(loss):
        raise TypeError(
            f"{caller}: loss must be a function of the output, got {type(loss).__name__}"
        )
    if not (precision is None or precision in _DTYPES or isinstance(precision, Policy)):
        raise ValueError(
            f"{caller}: precision must be one of {', '.join(map(str, _DTYPES))} or an "
            f"abnkit.precision.Policy, got {precision!r}"
        )


def _check_optimizer(optimizer: object) -> None:
    named = isinstance(optimizer, str) and optimizer in OPTIMIZERS
    if not (named or callable(optimizer) or isinstance(optimizer, torch.optim.Optimizer | None)):
        raise ValueError(
            "profile_memory: optimizer must be an optimizer, a function that makes one, or one "
            f"of {', '.join(OPTIMIZERS)}, got {optimizer!r}"
        )


def _tracked_report(step: Step, see_ops: bool) -> MemoryReport:
    """Runs the step under a `StorageTracker`, and returns its report.

    Without `see_ops` it sees only saved tensors, since a dispatch mode turns compiling off.
    """
    with step.on_copies() as step, closing(StorageTracker(step.model, step.device)) as tracker:
        parameters = list(step.model.parameters())
        stepper = _stepper(step)
        inputs = tracker.blocks_of(tensors_in((step.inputs, step.kwargs)), "input")
        owners = BlockOwners(tracker)
        with tracker if see_ops else nullcontext():
            with owners.recording():
                loss = step.forward()
            held = owners.held(loss, inputs)
            tracker.phase = "backward"
            step.backward(loss)
        gradients = tracker.blocks_of([p.grad for p in parameters], "gradient", "gradient")

        state = []
        if stepper is not None:
            tracker.phase = "optimizer"
            for shard, copy in zip(step.model.parameters(), step.shard_copies, strict=False):
                copy.grad = shard.grad
            with tracker:
                stepper.step()
            masters = [group["params"] for group in stepper.optimizer.param_groups]
            masters = [] if step.shard_copies else masters
            state = tracker.blocks_of(tensors_in((stepper.optimizer.state, masters)), "state")
        # The first step allocates the optimizer's state, but in training it is always there.
        resident = set(map(id, state))
        blocks = (block for block in tracker.blocks if id(block) not in resident)
        timeline = build_timeline(tracker.places, blocks)
        return MemoryReport(
            model=type(step.model).__name__,
            device=str(step.device),
            precision=str(step.precision).removeprefix("torch.") if step.precision else None,
            batch=step.batch,
            saved_bytes=sum(block.size for block in held),
            peak_bytes=_peak(timeline),
            allocator_peak_bytes=None,
            parameter_bytes=storage_bytes((parameters, list(step.model.buffers()))),
            gradient_bytes=sum(block.size for block in gradients),
            optimizer_bytes=sum(block.size for block in state),
            layers=_by_layer(step.model, held),
            ops=_by_op(held),
            timeline=tuple(timeline),
        )


def _stepper(step: Step) -> Stepper | None:
    """Returns a stepper with no loss scaling, since a skipped step would allocate no state."""
    if not isinstance(step.optimizer, torch.optim.Optimizer):
        return None
    masters = step.policy is not None and step.policy.level == "O2"
    return Stepper(step.optimizer, loss_scale=None, master_weights=masters, cudnn=True)


def _peak(timeline: list[Moment]) -> int:
    return max(moment.activation_bytes for moment in timeline)


def _by_layer(model: nn.Module, held: list[HeldBlock]) -> tuple[LayerMemory, ...]:
    sizes: Counter[str] = Counter()
    for block in held:
        sizes[block.layer] += block.size
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    return tuple(LayerMemory(name, kinds[name], size) for name, size in sizes.items() if size)


def _by_op(held: list[HeldBlock]) -> tuple[OpMemory, ...]:
    sizes: Counter[str] = Counter()
    for block in held:
        sizes[block.op] += block.size
    return tuple(OpMemory(name, size) for name, size in sizes.most_common() if size)
