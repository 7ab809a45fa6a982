"""`convert`."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import fx, nn

from abnkit.nn import ABN, ABNSync
from abnkit.nn.group_layers import SampleNormAct
from abnkit.nn.proxy import NormProxy
from abnkit.remat.budgets import parse_budget
from abnkit.remat.planner import Planner
from abnkit.remat.scope import check_bits
from abnkit.rewrite._private import BatchNorm, buffers_of
from abnkit.rewrite.budgeting import (
    PLANNER,
    PlannedForward,
    budget_holder,
    give_budget,
    why_no_budget,
)
from abnkit.rewrite.excluding import Exclude, ExcludedForward, excluded_modules, is_excluded
from abnkit.rewrite.fusion import known
from abnkit.rewrite.fusion.bindings import installed_on, uninstall
from abnkit.rewrite.fusion.classes import (
    extended,
    original_class,
    set_class,
    why_class_stays,
    why_forward_stays,
)
from abnkit.rewrite.fusion.group_norms import is_converted_sample_norm, is_sample_norm
from abnkit.rewrite.fusion.installing import (
    FusingForward,
    Settings,
    UnguardedForward,
    as_sync_layer,
    convert_norm,
    why_left_alone,
)
from abnkit.rewrite.fusion.norms import GuardedNorm, Record
from abnkit.rewrite.fusion.routing import routed
from abnkit.rewrite.stock import NormAddActivate
from abnkit.sync.pairing import Identity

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
    with all_or_nothing(model):
        for module in model.modules():
            _forget_options(module)
            if module in excluded:
                _exclude(module, sync)
            else:
                _convert_one(module, Settings(strategy, bits), sync)
        if parsed is not None:
            give_budget(budget_holder(model), parsed)
        elif not any(_saves(module) for module in model.modules()):
            warnings.warn(_nothing_to_save(model), stacklevel=2)
    return model


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"abnkit.{caller} takes a torch.nn.Module, got {type(model).__name__}")


def why_not_followed(caller: nn.Module) -> str | None:
    """Why the calls in a module's forward cannot be fused, if they cannot."""
    if why := why_forward_stays(caller):
        return why
    forward = inspect.unwrap(original_class(caller).forward)
    copy = routed(forward) if isinstance(forward, FunctionType) else "it is not a Python function"
    return copy if isinstance(copy, str) else None


def is_batch_norm(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "BatchNorm" in str(module.original_name)
    return isinstance(module, BatchNorm) and not isinstance(module, NormProxy)


def is_norm(module: nn.Module) -> bool:
    """Stock, converted or one of abnkit's layers."""
    return is_batch_norm(module) or is_sample_norm(module) or has_kernels(module)


def has_kernels(module: nn.Module) -> bool:
    return isinstance(module, GuardedNorm | ABN | SampleNormAct) or is_converted_sample_norm(module)


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    restore = _restorer(model)
    try:
        yield
    except BaseException:
        restore()
        raise


@contextmanager
def with_budget(model: nn.Module, budget: str) -> Iterator[Planner]:
    """For a while. A model that is converted already keeps its other settings."""
    restore, holder = _restorer(model), budget_holder(model)
    try:
        if any("_abnkit" in vars(m) or installed_on(m) for m in _python_modules(model)):
            _check_budget_applies(holder, {})
            give_budget(holder, parse_budget(budget))
            for state in map(vars, model.modules()):
                if isinstance(state.get("_record"), Record):
                    state["_record"] = Record()
        else:
            convert(model, budget=budget)
        yield vars(holder)[PLANNER]
    finally:
        restore()


def _restorer(model: nn.Module) -> Callable[[], None]:
    before = [(m, type(m), dict(vars(m)), dict(buffers_of(m))) for m in _python_modules(model)]

    def restore() -> None:
        for module, old, state, buffers in before:
            set_class(module, old)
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
            why = "revert has made it of stock operations"
        elif isinstance(norm, ABN) and not isinstance(norm, ABNSync):
            why = why_class_stays(norm)
        if why is not None:
            raise ValueError(f"abnkit.convert cannot synchronise {name or 'the model'}, as {why}")


def _check_budget_applies(holder: nn.Module, excluded: dict[nn.Module, str]) -> None:
    why = "exclude covers all of it" if holder in excluded else why_no_budget(holder)
    if why is not None:
        raise ValueError(f"abnkit.convert cannot give this {type(holder).__name__} a budget: {why}")
    for module, name in excluded.items():
        if (why := why_forward_stays(module)) is not None:
            raise ValueError(f"abnkit.convert cannot exclude {name} from a budget, as {why}")


def _saves(module: nn.Module) -> bool:
    return has_kernels(module) and not is_excluded(module)


def _forget_options(module: nn.Module) -> None:
    """The budget and the exclusions of an earlier call."""
    vars(module).pop(PLANNER, None)
    forward = installed_on(module)
    if isinstance(forward, PlannedForward | ExcludedForward) and module.forward is forward:
        uninstall(module)


def _exclude(module: Any, sync: bool) -> None:
    """A norm that synchronises needs abnkit's kernel. It runs alone, and saves what stock does."""
    if isinstance(module, ABN | GuardedNorm | nn.SyncBatchNorm) or (sync and is_batch_norm(module)):
        _convert_one(module, Settings("recompute", None), sync)
    elif installed_on(module) is not None:
        vars(module).pop("_abnkit", None)
        vars(module).pop("_record", None)
    installed = installed_on(module)
    if why_forward_stays(module) is None and (installed is None or module.forward is installed):
        ExcludedForward.install(module)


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
    if isinstance(module, ABN):
        if sync and not isinstance(module, ABNSync):
            set_class(module, extended(type(module), as_sync_layer))
            vars(module)["_identity"] = Identity()
            module.group = None
    elif is_batch_norm(module) or is_sample_norm(module):
        if why_left_alone(module) is None:
            convert_norm(module, settings, sync)
    elif why_forward_stays(module) is None:
        is_fast = type(module).forward in known.FAST_PATHS
        if is_fast or _calls_norms(module):
            vars(module)["_abnkit"] = settings
            if (forward := installed_on(module)) is None or forward.owner() is not module:
                (UnguardedForward if is_fast else FusingForward).install(module)


def _calls_norms(module: nn.Module) -> bool:
    """Wrappers such as DistributedDataParallel and lists have nothing of their own to fuse."""
    if isinstance(module, nn.DataParallel):
        return False
    is_torchs = str(getattr(type(module).forward, "__module__", "")).startswith("torch.")
    if is_torchs and not isinstance(module, nn.Sequential | fx.GraphModule):
        return False
    return not isinstance(module, SampleNormAct) and any(
        is_norm(part) for part in _python_modules(module)
    )
