"""Defines `convert`, which gives a model's modules abnkit's forward and settings."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import fx, nn

from abnkit._torch_private import buffers_of
from abnkit.nn import ABN
from abnkit.remat import engine
from abnkit.remat.budgets import Budget, parse_budget
from abnkit.remat.planner import Planner
from abnkit.remat.scope import check_bits
from abnkit.rewrite.bindings import installed_on, uninstall
from abnkit.rewrite.budgeting import OWNERS_PLANNER, PLANNER, budget_holder
from abnkit.rewrite.converted_norms import is_batch_norm, is_layer, is_norm
from abnkit.rewrite.excluding import Exclude, excluded_modules
from abnkit.rewrite.forwards import (
    SETTINGS,
    Settings,
    convert_module,
    is_excluded,
    settings_of,
    why_forward_stays,
    why_left_alone,
)
from abnkit.rewrite.stock import NormAddActivate

Module = TypeVar("Module", bound=nn.Module)

STRATEGIES = ("recompute", "inplace")
_ANY_MODEL = "convert(model, budget=0.4) saves memory in any model"


def convert(
    model: Module,
    strategy: str = "recompute",
    *,
    sync: bool = False,
    bits: int | None = None,
    budget: float | str | None = None,
    exclude: Exclude = None,
) -> Module:
    """Makes `model` hold about half as much for backward, and returns it. See docs/convert.md.

    Each BatchNorm, GroupNorm and InstanceNorm runs in one kernel with the addition and activation
    that follow it, under `abnkit.recompute`. The function, the modules, the parameters and the
    state dict stay as they were. A second call replaces the settings of the first.
    `abnkit.summary` lists what is fused.

    Args:
        strategy: "recompute" keeps each norm's input. "inplace" keeps its output where the
            activation can be inverted, and recomputes elsewhere.
        sync: train on the statistics of all ranks or replicas, as a `SyncBatchNorm` always does.
        bits: passed on to `abnkit.recompute`.
        budget: bounds the peak of forward and backward in any model, by running ops again in
            backward. A share of the unconverted model's peak, a size such as "8GiB", "min", or
            "auto" for what the device has free. See docs/budget.md.
        exclude: module names, glob patterns, or a function of (name, module). Those modules and
            their children are not fused, packed or replayed. `sync` still applies to them.
    """
    check_model("convert", model)
    if strategy not in STRATEGIES:
        raise ValueError(f"abnkit.convert: strategy must be one of {STRATEGIES}, got {strategy!r}")
    if not isinstance(sync, bool):
        raise TypeError(f"abnkit.convert: sync must be True or False, got {sync!r}")
    check_bits(bits)
    if sync:
        _check_all_can_sync(model)
    parsed = None if budget is None else parse_budget(budget)
    excluded = excluded_modules(model, exclude)
    if parsed is not None:
        _check_budget_applies(budget_holder(model), excluded)
    settings = Settings(strategy, bits)
    with _all_or_nothing(model):
        for module in model.modules():
            _convert_one(module, settings._replace(is_excluded=module in excluded), sync)
        if parsed is not None:
            _give_budget(budget_holder(model), parsed, settings)
        elif not any(_saves(module) for module in model.modules()):
            warnings.warn(_nothing_to_save(model), stacklevel=2)
    return model


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"abnkit.{caller} takes a torch.nn.Module, got {type(model).__name__}")


@contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[None]:
    restore = _restorer(model)
    try:
        yield
    except BaseException:
        restore()
        raise


@contextmanager
def with_budget(model: nn.Module, budget: str) -> Iterator[Planner]:
    """Gives the model a budget until the block ends. A converted one keeps its other settings."""
    restore, holder = _restorer(model), budget_holder(model)
    forwards = [forward for forward in map(installed_on, model.modules()) if forward is not None]
    memories = [forward.memory for forward in forwards]
    try:
        for forward in forwards:
            forward.memory = {}
        if forwards:
            _check_budget_applies(holder, {})
            _give_budget(holder, parse_budget(budget), settings_of(holder) or Settings())
        else:
            convert(model, budget=budget)
        yield vars(holder)[PLANNER]
    finally:
        restore()
        for forward, memory in zip(forwards, memories, strict=True):
            forward.memory = memory


def _restorer(model: nn.Module) -> Callable[[], None]:
    before = [(m, dict(vars(m)), dict(buffers_of(m))) for m in _python_modules(model)]

    def restore() -> None:
        for module, state, buffers in before:
            vars(module).clear()
            vars(module).update(state)
            buffers_of(module).update(buffers)

    return restore


def _python_modules(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]


def _check_all_can_sync(model: nn.Module) -> None:
    for name, norm in model.named_modules():
        why = why_left_alone(norm) if is_batch_norm(norm) else None
        if isinstance(norm, NormAddActivate):
            why = "revert has replaced it with stock operations"
        if why is not None:
            raise ValueError(f"abnkit.convert cannot synchronise {name or 'the model'}, as {why}")


def _check_budget_applies(holder: nn.Module, excluded: dict[nn.Module, str]) -> None:
    why = "exclude covers all of it" if holder in excluded else why_forward_stays(holder)
    if why is None and inspect.unwrap(type(holder).forward) is nn.Module.forward:
        why = "it has no forward. Give the budget to the module that you call"
    if why is not None:
        raise ValueError(f"abnkit.convert cannot give this {type(holder).__name__} a budget: {why}")
    for module, name in excluded.items():
        if (why := why_forward_stays(module)) is not None:
            raise ValueError(f"abnkit.convert cannot exclude {name} from a budget, as {why}")
    engine.require()


def _give_budget(holder: nn.Module, budget: Budget, settings: Settings) -> None:
    if settings_of(holder) is None:
        convert_module(holder, settings)
    vars(holder)[PLANNER] = planner = Planner(budget)
    parts = filter(_can_take_forward, _python_modules(holder)[1:])
    if (part := max(parts, key=_count_trained, default=None)) is not None:
        if settings_of(part) is None:
            convert_module(part, settings)
        vars(part)[OWNERS_PLANNER] = planner


def _can_take_forward(module: nn.Module) -> bool:
    if is_norm(module) or isinstance(module, nn.DataParallel | nn.modules.lazy.LazyModuleMixin):
        return False
    has_forward = inspect.unwrap(type(module).forward) is not nn.Module.forward
    return has_forward and why_forward_stays(module) is None


def _count_trained(module: nn.Module) -> int:
    trained = (p for p in module.parameters() if p.requires_grad)
    return sum(p.numel() for p in trained if not nn.parameter.is_lazy(p))


def _saves(module: nn.Module) -> bool:
    is_converted = is_norm(module) and settings_of(module) is not None
    return (is_converted or is_layer(module)) and not is_excluded(module)


def _nothing_to_save(model: nn.Module) -> str:
    cause, cure = "it has no BatchNorm, GroupNorm or InstanceNorm", _ANY_MODEL
    for name, norm in model.named_modules():
        if is_norm(norm):
            why = "it is excluded" if is_excluded(norm) else why_left_alone(norm)
            cause = f"all its norms are left alone, {name or 'the first'} as {why}"
            cure = f"abnkit.summary(model) gives each one's reason. {_ANY_MODEL}"
            break
    return f"abnkit.convert has nothing to save in this model: {cause}. {cure}."


def _convert_one(module: Any, settings: Settings, sync: bool) -> None:
    for name in (PLANNER, OWNERS_PLANNER):
        vars(module).pop(name, None)
    if sync and isinstance(module, ABN) and module._identity is None:
        module._synchronise(None)
    if why_forward_stays(module) is not None:
        return
    if is_layer(module):
        # A subclass's own forward is watched for batch statistics that would not be synchronised.
        has_own_forward = not type(module).forward.__module__.startswith(ABN.__module__)
        needs_forward = settings.is_excluded or (
            sync and isinstance(module, ABN) and has_own_forward
        )
    elif is_norm(module):
        needs_forward = why_left_alone(module) is None
    else:
        needs_forward = settings.is_excluded or _calls_norms(module)
    if needs_forward:
        convert_module(module, settings, sync)
    elif vars(module).pop(SETTINGS, None) is not None:
        uninstall(module)


def _calls_norms(module: nn.Module) -> bool:
    """Whether the module's own forward may call a norm. A parallel wrapper or a list does not."""
    if isinstance(module, nn.DataParallel):
        return False
    is_torchs = str(getattr(type(module).forward, "__module__", "")).startswith("torch.")
    if is_torchs and not isinstance(module, nn.Sequential | fx.GraphModule):
        return False
    return any(map(is_norm, _python_modules(module)))
