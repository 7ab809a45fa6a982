"""Measures the memory of one training step of any model."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abnkit._module_stack import tracking_modules
from abnkit.memory._private import has_compiled_parts
from abnkit.memory.allocator import allocator_timeline
from abnkit.memory.batches import batch_size
from abnkit.memory.holders import Holders, Holding
from abnkit.memory.ledger import Ledger
from abnkit.memory.report import LayerMemory, MemoryReport, OpMemory
from abnkit.memory.step import OPTIMIZERS, OptimizerChoice, Precision, Step, mean_of_outputs
from abnkit.memory.timeline import Moment, build_timeline
from abnkit.memory.trees import storage_bytes, tensors_in
from abnkit.nn import DataParallel
from abnkit.precision import Policy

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
    are left as they were. On the meta device nothing is computed or allocated.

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
    # The wrapper would wait for other ranks, or run its replicas on threads that are not watched.
    while isinstance(model, DistributedDataParallel | nn.DataParallel | DataParallel):
        model = model.module
    step = Step(model, inputs, kwargs or {}, loss or mean_of_outputs, precision, optimizer)

    compiled = has_compiled_parts(model)
    # Tracking would make the compiler start again, on other code than the user's.
    with nullcontext() if compiled else tracking_modules():
        count = _count(step, see_ops=not compiled)
    allocated = allocator_timeline(step)
    timeline = count.timeline
    if compiled:
        if allocated is None:
            raise ValueError(
                "profile_memory: only the allocator sees a compiled model's memory, so it needs a "
                "real device, with no other profiler running"
            )
        timeline = allocated + [moment for moment in timeline if moment.phase == "optimizer"]

    return MemoryReport(
        model=type(model).__name__,
        device=str(step.device),
        precision=None if precision is None else str(precision).removeprefix("torch."),
        batch=batch_size(model, (*inputs, *step.kwargs.values())),
        saved_bytes=sum(holding.size for holding in count.holdings),
        peak_bytes=_peak(timeline),
        allocator_peak_bytes=None if allocated is None else _peak(allocated),
        parameter_bytes=count.parameter_bytes,
        gradient_bytes=count.gradient_bytes,
        optimizer_bytes=count.optimizer_bytes,
        layers=_by_layer(model, count.holdings),
        ops=_by_op(count.holdings),
        timeline=tuple(timeline),
    )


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


class _Count(NamedTuple):
    holdings: list[Holding]
    timeline: list[Moment]
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int


def _count(step: Step, see_ops: bool) -> _Count:
    """Without `see_ops` it sees only what is saved: a dispatch mode turns compiled code off."""
    with step.rehearsal() as step, closing(Ledger(step.model, step.device)) as ledger:
        parameters = list(step.model.parameters())
        stepper = step.stepper()
        inputs = ledger.adopt(tensors_in((step.inputs, step.kwargs)), "input")
        holders = Holders(ledger)
        with ledger if see_ops else nullcontext():
            with holders.recording():
                loss = step.forward()
            holdings = holders.holdings(loss, inputs)
            ledger.phase = "backward"
            step.backward(loss)
        gradients = ledger.adopt([p.grad for p in parameters], "gradient", "gradient")

        state = []
        if stepper is not None:
            ledger.phase = "optimizer"
            step.hand_over_gradients()
            with ledger:
                stepper.step()
            masters = [group["params"] for group in stepper.optimizer.param_groups]
            masters = [] if step.copies else masters
            state = ledger.adopt(tensors_in((stepper.optimizer.state, masters)), "state")
        # The first step makes the state, but in training it is there all the time.
        resident = set(map(id, state))
        return _Count(
            holdings,
            build_timeline(ledger.places, (b for b in ledger.blocks if id(b) not in resident)),
            storage_bytes((parameters, list(step.model.buffers()))),
            sum(block.size for block in gradients),
            sum(block.size for block in state),
        )


def _peak(timeline: list[Moment]) -> int:
    return max(moment.activation_bytes for moment in timeline)


def _by_layer(model: nn.Module, holdings: list[Holding]) -> tuple[LayerMemory, ...]:
    sizes: Counter[str] = Counter()
    for holding in holdings:
        sizes[holding.layer] += holding.size
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    return tuple(LayerMemory(name, kinds[name], size) for name, size in sizes.items() if size)


def _by_op(holdings: list[Holding]) -> tuple[OpMemory, ...]:
    sizes: Counter[str] = Counter()
    for holding in holdings:
        sizes[holding.op] += holding.size
    return tuple(OpMemory(name, size) for name, size in sizes.most_common() if size)
