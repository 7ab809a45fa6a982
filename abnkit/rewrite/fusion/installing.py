"""Where a call enters a converted model: a caller's `forward`, and the classes of its norms."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from abnkit._pickles import pickled_stably
from abnkit._torch_private import is_replica, never_compiled
from abnkit.nn import ABN, ABNSync
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat.compiled import rebuildable
from abnkit.remat.guards import GuardedRecompute, unguarded
from abnkit.rewrite._private import BatchNorm, compiler_is_loaded
from abnkit.rewrite.fusion.bindings import BoundForward, installed_on
from abnkit.rewrite.fusion.classes import (
    Class,
    extended,
    original_class,
    set_class,
    subclass,
    why_class_stays,
)
from abnkit.rewrite.fusion.evaluator import OWN_FORWARDS
from abnkit.rewrite.fusion.group_norms import SAMPLE_NORMS, is_sample_norm, why_sample_norm_stays
from abnkit.rewrite.fusion.norms import GuardedNorm, GuardedSyncNorm, Record
from abnkit.rewrite.fusion.saving_check import SavingCheck
from abnkit.rewrite.fusion.shortcuts import QuickEvaluator
from abnkit.rewrite.fusion.sync_guard import SyncGuard


@pickled_stably
class Settings(NamedTuple):
    strategy: str
    bits: int | None


def _enter(module: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or plain_ops_needed():
        # A norm's own forward would call F.batch_norm, which does not synchronise.
        if not (isinstance(module, GuardedNorm) and module._synchronises()):
            return _marked(module, forward(*args, **kwargs), args)
        return _evaluate_eagerly(module, forward, args, kwargs)
    if not hasattr(module, "_abnkit"):  # reverted, while something kept its forward
        return forward(*args, **kwargs)
    return (_evaluate_eagerly if compiler_is_loaded() else _evaluate)(module, forward, args, kwargs)


class FusingForward(BoundForward):
    """The forward of a module that fuses the norms that it calls, under `recompute`."""

    __slots__ = ()
    enter = _enter

    @staticmethod
    def enter_compiled(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _marked(module, type(module).forward(module, *args, **kwargs), args)


def _marked(module: Any, out: Any, args: tuple[Any, ...]) -> Any:
    is_norm = torch.compiler.is_compiling() and isinstance(module, (GuardedNorm, *SAMPLE_NORMS))
    return rebuildable(out, args[0]) if is_norm and args else out


def _run_unguarded(_: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    with unguarded():
        return forward(*args, **kwargs)


class UnguardedForward(BoundForward):
    """For `known.FAST_PATHS`, which would notice the guard and compute otherwise."""

    __slots__ = ()
    enter, is_followed = _run_unguarded, False


def _evaluate(module: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or plain_ops_needed():
        return _AdoptingEvaluator(module).run(forward, args, kwargs)
    check = nullcontext() if isinstance(module, SAMPLE_NORMS) else SavingCheck()  # not a model
    with GuardedRecompute(module._abnkit and module._abnkit.bits), check:
        return _AdoptingEvaluator(module).run(forward, args, kwargs)


_evaluate_eagerly = never_compiled(_evaluate)


class _AdoptingEvaluator(QuickEvaluator):
    def meet_stock_sync_norm(self, norm: nn.Module) -> None:
        if self.settings is not None and not is_replica(norm) and why_left_alone(norm) is None:
            convert_norm(norm, self.settings, sync=True)


def why_left_alone(norm: nn.Module) -> str | None:
    """Why a norm cannot be converted, if it cannot."""
    if is_sample_norm(norm):
        return why_sample_norm_stays(norm)
    if isinstance(norm, GuardedNorm):
        return None
    if why := why_class_stays(norm):
        return why
    try:
        extended(type(norm), as_norm)
    except TypeError as error:
        return f"its class cannot be extended: {error}"
    return None


def convert_norm(norm: Any, settings: Settings, sync: bool) -> None:
    if is_sample_norm(norm):
        vars(norm).update(_abnkit=settings, _record=Record())
        if (forward := installed_on(norm)) is None or forward.owner() is not norm:
            FusingForward.install(norm)
        return
    base = original_class(norm)
    if base is nn.SyncBatchNorm and _trains_on_cpus():
        set_class(norm, extended(base, as_cpu_sync_norm))
    elif not isinstance(norm, GuardedNorm):
        set_class(norm, extended(base, as_norm))
    vars(norm)["_abnkit"] = settings
    sync = sync or issubclass(base, nn.SyncBatchNorm)
    norm._configure(inverts=settings.strategy == "inplace", sync=sync)


def as_caller(base: Class) -> nn.Module:
    """Pickles of version 1 ask `blank` for a caller with this, which then made a subclass."""
    FusingForward.install(module := base.__new__(base))
    return module


def as_norm(base: Class) -> Class:
    guard = GuardedSyncNorm if issubclass(base, nn.SyncBatchNorm) else GuardedNorm
    made: Any = subclass(base, guard) if issubclass(guard, base) else subclass(base, base, guard)
    made._owns_forward = base.forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward)
    if made._owns_forward:
        OWN_FORWARDS[_wrap_forward(made, base, _enter)] = made
        made._abnkit = None  # for an instance that the model makes itself
    return made  # type: ignore[no-any-return]


def as_cpu_sync_norm(base: Class) -> Class:
    """For `nn.SyncBatchNorm`, whose instances DistributedDataParallel refuses on a CPU."""
    made: Any = subclass(base, nn.BatchNorm2d, GuardedNorm)
    made._check_input_dim = nn.SyncBatchNorm._check_input_dim
    return made  # type: ignore[no-any-return]


def as_sync_layer(base: Class) -> Class:
    """For a subclass of `ABN`."""
    made = subclass(base, ABNSync) if issubclass(ABNSync, base) else subclass(base, base, ABNSync)
    if not base.forward.__module__.startswith(ABN.__module__):
        _wrap_forward(made, base, never_compiled(_enter_sync_layer))
    return made


def _enter_sync_layer(layer: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    with SyncGuard(layer, args[0] if args else None) if layer.training else nullcontext():
        return forward(*args, **kwargs)


def _trains_on_cpus() -> bool:
    return dist.is_available() and dist.is_initialized() and not torch.cuda.device_count()


def _wrap_forward(made: Any, base: Class, enter: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return enter(self, super(made, self).forward, args, kwargs)

    # torch.compile limits its graphs by code object, so classes should not share one.
    forward.__code__ = forward.__code__.replace()
    made.forward = functools.wraps(base.forward)(forward)
    return forward
