"""Defines the `forward` that `convert` gives to each norm, and to each module that has one."""

import inspect
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit._torch_private import BatchNorm, is_replica, never_compiled
from abnkit.functional.taped import new_site
from abnkit.nn import statistics
from abnkit.nn.statistics import STOCK_FORWARDS, running_for_call, statistics_of
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat import engine
from abnkit.remat._private import compiler_is_loaded
from abnkit.remat.compiled import rebuildable
from abnkit.remat.scope import Taped
from abnkit.rewrite.bindings import BoundForward, installed_on
from abnkit.rewrite.budgeting import PLANNER, run_planned, warn_if_bypassed, warn_if_compiled
from abnkit.rewrite.converted_norms import (
    SAMPLE_NORMS,
    add_norm_state,
    is_batch_norm,
    needs_stock,
    run_batch_norm,
    run_if_usual,
    synchronises,
)
from abnkit.rewrite.own_forwards import OwnForward, run_if_own
from abnkit.sync.groups import Group, GroupChoice

SETTINGS = "_abnkit"  # the attribute that holds a converted module's settings


@pickled_stably
class Settings(NamedTuple):
    strategy: str = "recompute"
    bits: int | None = None
    is_excluded: bool = False


class ConvertedForward(BoundForward):
    """Runs the class's `forward` on the engine's tape. On a BatchNorm, it runs abnkit's kernels."""

    __slots__ = ()

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, tape = vars(module), engine.current_tape()
        # The module was reverted, but something kept this forward.
        if (settings := state.get(SETTINGS)) is None:
            return type(module).forward(module, *args, **kwargs)
        is_joined = tape is not None and tape.bits == (settings.bits or 0)
        if is_joined and not settings.is_excluded and PLANNER not in state:
            is_stock_norm = type(module).forward in STOCK_FORWARDS and len(args) == 1 and not kwargs
            site = self.memory.get("site") if is_stock_norm else None
            out = None if site is None else run_if_usual(module, site, *args)
            return self._run(module, tape, args, kwargs) if out is None else out
        # The compiler would otherwise start on the frames below, after a graph break.
        enter = _enter_tape_eagerly if compiler_is_loaded() else ConvertedForward._enter_tape
        return enter(self, module, settings, args, kwargs)

    @staticmethod
    def enter_compiled(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        warn_if_compiled(module)
        is_norm = isinstance(module, BatchNorm) and hasattr(module, "_skipped")
        if is_norm and type(module).forward in STOCK_FORWARDS and not plain_ops_needed():
            out = _run_stock_forward(module, None, *args, **kwargs)
        elif getattr(module, "_identity", None) is not None and module.training:
            out = _run_own_forward_eagerly(module, None, args, kwargs)
        else:
            out = type(module).forward(module, *args, **kwargs)
        is_marked = (is_norm or isinstance(module, SAMPLE_NORMS)) and args
        return rebuildable(out, args[0]) if is_marked and not module._abnkit.is_excluded else out

    def _enter_tape(
        self, module: Any, settings: Settings, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        def run() -> Any:
            return self._run(module, engine.current_tape(), args, kwargs)

        if engine.current_tape() is None:
            warn_if_bypassed(module)
        if settings.is_excluded:
            return _run_excluded(run)
        if type(module).forward in STOCK_FORWARDS and engine.current_tape() is None:
            return run()  # a lone BatchNorm has nothing to fuse with
        stock_norms = StockNorms(module, settings)
        if not self.memory.get("has_run"):
            self.memory["has_run"] = True
            stock_norms.convert_added()

        def run_taped() -> Any:
            with Taped(settings.bits):
                if (tape := engine.current_tape()) is not None:
                    tape.on_stock_batch_norm(stock_norms)
                return run()

        return run_planned(module, run_taped, (args, kwargs), settings.bits)

    def _run(self, module: Any, tape: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, state = type(module).forward, vars(module)
        if "_skipped" in state:  # a converted BatchNorm, or an ABN that `convert` synchronises
            site = self._site(module, tape)
            if forward in STOCK_FORWARDS:
                return _run_stock_forward(module, site, *args, **kwargs)
            return _run_own_forward(module, site, args, kwargs)
        if not isinstance(module, SAMPLE_NORMS) or (site := self._site(module, tape)) is None:
            return forward(module, *args, **kwargs)
        outer, tape.site = tape.site, site
        try:
            return forward(module, *args, **kwargs)
        finally:
            tape.site = outer

    def _site(self, norm: Any, tape: Any) -> Any:
        """Returns the engine's record of this norm, if the engine is running."""
        self.memory["has_run"] = True
        if tape is None:
            return None
        if (site := self.memory.get("site")) is None:
            site = self.memory["site"] = new_site(norm, norm._abnkit.strategy == "inplace")
        return site

    def methods_for(self, module: nn.Module) -> dict[str, Any]:
        if not isinstance(module, BatchNorm):
            return {}
        methods = self._apply, self._load_from_state_dict, self.reset_running_stats, self.set_group
        return {method.__name__: method for method in methods}

    def _apply(self, *args: Any, **kwargs: Any) -> nn.Module:
        norm = self.owner()
        cast = MethodType(type(norm)._apply, norm)
        if (region := vars(norm).get("_abnkit_float32")) is not None:  # `keep_float32` sets this.
            cast = partial(region.apply, cast)  # type: ignore[assignment]
        statistics.keep_wide(norm, partial(cast, *args, **kwargs))
        return norm

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        norm = self.owner()
        load = partial(type(norm)._load_from_state_dict, norm, state_dict, prefix, *rest)
        statistics.load_wide(norm, state_dict, prefix, load)

    def reset_running_stats(self) -> None:
        norm: Any = self.owner()
        type(norm).reset_running_stats(norm)
        statistics.reset_counters(norm)

    def set_group(self, group: Group) -> None:
        """Sets the ranks to join, if the norm synchronises. See `abnkit.ABNSync`."""
        state = vars(self.owner())
        state["_group_choice"] = GroupChoice(group)
        if "process_group" in state:
            state["process_group"] = group


_enter_tape_eagerly = never_compiled(ConvertedForward._enter_tape)


def _run_stock_forward(norm: Any, site: Any, input: Tensor) -> Tensor:
    if (site is None or type(input) is not Tensor) and not torch.compiler.is_compiling():  # noqa: SIM102
        if needs_stock(norm, input):
            return type(norm).forward(norm, input)  # type: ignore[no-any-return]
    norm._check_input_dim(input)
    running, training = running_for_call(norm)
    settings = running, training, norm.momentum, norm.eps
    return run_batch_norm(norm, site, input, norm.weight, norm.bias, *settings)


def _run_own_forward(norm: Any, site: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else None
    is_traced = x is not None and not isinstance(x, Tensor)
    with nullcontext() if is_traced else OwnForward(norm, site, x):
        return type(norm).forward(norm, *args, **kwargs)


_run_own_forward_eagerly = never_compiled(_run_own_forward)


def _run_excluded(run: Any) -> Any:
    """Runs an excluded module, whose ops are never fused, packed or run again."""
    if (tape := engine.current_tape()) is None:
        return run()
    tape.exclusions += 1
    try:
        return run()
    finally:
        tape.exclusions -= 1


class StockNorms:
    """The engine calls this where a stock BatchNorm op trains inside a converted model."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._synchronised: dict[int, nn.Module] | None = None

    def __call__(self, *arguments: Any) -> Tensor | None:
        """Synchronises an `F.batch_norm` that a parent calls on a sync norm's statistics."""
        if self._synchronised is None:
            self.convert_added()
            norms = (m for m in self._model.modules() if is_batch_norm(m) and synchronises(m))
            self._synchronised = {id(statistics_of(norm).mean): norm for norm in norms}
        if not arguments or arguments[3] is None:
            return None
        x, weight, bias, mean, var, *settings = arguments
        if (norm := self._synchronised.get(id(mean))) is None:
            return None
        return run_if_own(norm, None, x, mean, var, weight, bias, *settings)

    def convert_added(self) -> None:
        """Converts the norms that `convert_sync_batchnorm` has put in since `convert`."""
        for norm in () if is_replica(self._model) else self._model.modules():
            is_new = isinstance(norm, nn.SyncBatchNorm) and SETTINGS not in vars(norm)
            if is_new and why_left_alone(norm) is None:
                convert_module(norm, self._settings, sync=True)


def convert_module(module: nn.Module, settings: Settings, sync: bool = False) -> None:
    vars(module)[SETTINGS] = settings
    if is_batch_norm(module):
        add_norm_state(module, sync)
    forward = installed_on(module)
    if forward is None or forward.owner() is not module:
        forward = ConvertedForward.install(module)
    forward.memory = {}


def settings_of(module: nn.Module) -> Settings | None:
    return vars(module).get(SETTINGS)


def is_excluded(module: nn.Module) -> bool:
    return (settings := settings_of(module)) is not None and settings.is_excluded


def why_forward_stays(module: nn.Module) -> str | None:
    """Says why a module cannot be given another forward, if it cannot."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is scripted"
    if "forward" in vars(module) and installed_on(module) is None:
        return "its forward has been replaced on the instance"
    if not isinstance(inspect.getattr_static(type(module), "forward"), FunctionType):
        return "its forward is not a Python method"
    return "it is quantized" if type(module).__module__.startswith("torch.ao.") else None


def why_left_alone(norm: nn.Module) -> str | None:
    """Says why a norm cannot be converted, if it cannot."""
    if why := why_forward_stays(norm):
        return why
    if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    if isinstance(norm, SAMPLE_NORMS) and getattr(norm, "track_running_stats", False):
        return "it tracks running statistics"
    return None
