"""Runs a converted model's code, and holds each norm back until it knows what follows."""

import operator
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit import _module_stack as module_stack
from abnkit._torch_private import is_parameter
from abnkit.remat.guards import active_guard, tensors_among, unguarded
from abnkit.remat.storages import before_exposure, before_foreign_code, is_exposed, output_at
from abnkit.rewrite._private import BatchNorm, is_observed
from abnkit.rewrite.fusion import harmless, known
from abnkit.rewrite.fusion.bindings import BoundForward
from abnkit.rewrite.fusion.group_norms import (
    FUNCTIONAL_SITES,
    SAMPLE_FORWARDS,
    SAMPLE_NORMS,
    GroupSite,
    is_converted_sample_norm,
    layer_site,
)
from abnkit.rewrite.fusion.norms import (
    CALLED_FROM_OUTSIDE,
    HOOKED,
    IDENTITY,
    GuardedNorm,
    Site,
    functional_site,
    is_ordinary,
)
from abnkit.rewrite.fusion.routing import EVALUATOR, routed
from abnkit.rewrite.fusion.sync_guard import SyncGuard
from abnkit.rewrite.fusion.waiting import Deferred, WaitingNorms

_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodDescriptorType)
_NORM_FORWARDS = (GuardedNorm.forward, BatchNorm.forward, nn.SyncBatchNorm.forward)
_NOT_ORDINARY = "its input is not an ordinary tensor"

# The `forward` of each converted norm's class that has its own, and that class.
OWN_FORWARDS: dict[object, Any] = {}


class Evaluator(WaitingNorms):
    """One outermost call's state. Only the last group of methods touches tensors."""

    RETURNED = "it is returned to a hook, or to code that is not followed"

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module  # whose code is running
        self.settings = getattr(module, "_abnkit", None)

    def run(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = self._enter(self.module, forward, args, kwargs)
        except BaseException as error:
            self.settle_after(type(error))
            raise
        self.settle(CALLED_FROM_OUTSIDE if isinstance(self.module, SAMPLE_NORMS) else self.RETURNED)
        return self.value(result)

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(target, nn.Module):
            return self._handed_back(self._call_forward(target, target, args, kwargs))
        if isinstance(target, nn.SyncBatchNorm) and not isinstance(target, GuardedNorm):
            self.meet_stock_sync_norm(target)
        if is_observed(target):
            self.settle(HOOKED.format(type(target).__name__))
            return self.enter_observed(target, [*map(self.value, args)], kwargs)
        return self._handed_back(self.call_unobserved(target, args, kwargs))

    def _handed_back(self, result: Any) -> Any:
        """After a swallowed error, a variable may be read that had been handed on for good."""
        why = "it is in a with block that may swallow an error"
        return self.value(result, why) if self.may_resume else result

    def call_unobserved(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call_forward(target, target.forward, args, kwargs)

    def _call_forward(
        self, target: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(forward, BoundForward) and forward.is_followed:
            owner: Any = forward.owner(target)
            original = forward.original(owner)
        elif type(forward) is MethodType and _is_own_forward(forward.__func__):
            owner = forward.__self__
            original = super(OWN_FORWARDS[forward.__func__], owner).forward  # type: ignore[misc]
        else:
            return self._invoke(target, forward, args, kwargs)
        if getattr(owner, "_abnkit", None) not in (None, self.settings):
            return self._opaque(target, args, kwargs, "{} was converted with other settings")
        return self._enter(owner, original, args, kwargs)

    def _enter(
        self, module: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not isinstance(module, GuardedNorm) or not module._synchronises():
            return self._invoke(forward, forward, args, kwargs, follow=True)
        with SyncGuard(module, _stand_in(args[0]) if args else None):
            return self._invoke(forward, forward, args, kwargs, follow=True)

    def method(self, name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`owner.name(...)`, for the names of a tensor's activations, additions and casts."""
        if issubclass(type(owner), nn.Module):  # as in `self.relu(x)`
            return self.call(getattr(self.reading(owner, name), name), *args, **kwargs)
        if name in known.CASTS:
            target = self.value(args[0]) if len(args) == 1 and not kwargs else None
            if (site := _site_of(owner)) is not None and self.casts(site, name, target):
                return owner
        elif isinstance(self.module, GuardedNorm) and owner is self.module._statistics().batches:
            if all(map(self.is_data, (owner, *args, kwargs))):  # it counts its own batch
                return self.execute(getattr(owner, name), [*args], kwargs)
        elif _site_of(owner) is not None or type(owner) is Tensor:
            return self.call(getattr(Tensor, name), owner, *args, **kwargs)
        return self.call(getattr(self.reading(self.value(owner), name), name), *args, **kwargs)

    def add(self, left: Any, right: Any, inplace: bool) -> Any:
        if self._fused_add(left, right):
            return left
        # Writing to the left operand is part of the meaning, unless no one else has it.
        if (not inplace or _is_private(left)) and self._fused_add(right, left, second=True):
            return right
        why = "the addition broadcasts, changes dtype or layout, or writes to a shared tensor"
        left, right = self.value(left, why), self.value(right, why)
        if inplace and type(left) not in (int, float):
            return operator.iadd(self.foreign(left), self.operand(right))
        return self.operand(left) + self.operand(right)

    def _fused_add(self, item: Any, other: Any, second: bool = False) -> bool:
        site = _site_of(item)
        if site is None or site.activation is not IDENTITY or site.residual is not None:
            return False
        if site.syncs and _site_of(other) and self.waiting.index(other) > self.waiting.index(item):
            return False  # it has to run before the other, which can take the addition instead
        if site.cast is not None or (second and not self.is_like_input(site)):
            return False
        if type(_site_of(other)) is GroupSite and not self.is_like_input(other.site):
            self.value(other, "it is a residual")  # its input cannot stand in for it
        if not self.addable(site.x, _stand_in(other), same_layout=second):
            return False
        residual = self.value(other, "it is a residual", last_reader=True)
        if item.site is None:  # it was needed for the residual
            return False
        site.residual = residual
        return True

    def _invoke(
        self,
        target: Any,
        bound: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        follow: bool = False,
    ) -> Any:
        """Calls `target`, which comes to calling `bound`."""
        function, owner = bound, None
        if type(bound) is MethodType and isinstance(bound.__self__, nn.Module):
            function, owner = bound.__func__, bound.__self__
        if type(function) not in _FUNCTIONS and type(function) is not type:
            return self._opaque(target, args, kwargs)
        if function in _NORM_FORWARDS:
            norm, *inputs = [*([] if owner is None else [owner]), *args, *kwargs.values()] or [None]
            if isinstance(norm, GuardedNorm) and len(inputs) == 1 and kwargs.keys() <= {"input"}:
                return self._norm(norm, inputs[0])
        if function in SAMPLE_FORWARDS:
            norm, *inputs = [*([] if owner is None else [owner]), *args, *kwargs.values()] or [None]
            if is_converted_sample_norm(norm) and len(inputs) == 1 and kwargs.keys() <= {"input"}:
                x = self.value(inputs[0], "another norm follows", last_reader=True)
                norm = self.reading(self.reading(norm, "weight"), "bias")
                if isinstance(norm, nn.Module):
                    return self._defer_group(layer_site(norm, function, x))
        if known.is_reader(function, owner):
            is_producer = type(owner) in known.PRODUCERS
            if is_producer and args and (site := _site_of(args[0])) and not self.may_resume:
                site.reader = owner
            values = [self.value(argument, "no activation follows", True) for argument in args]
            out = self._harmless(target, values, kwargs)
            return Deferred(None, out) if is_producer else out
        if (result := self._known_function(bound, function, args, kwargs)) is not NotImplemented:
            return result
        if is_followable(function) and (follow or self._is_worth_following(owner, args)):
            copy = routed(function)
            if not isinstance(copy, str):
                return self.follow(copy, owner, args, kwargs)
            return self._opaque(bound, args, kwargs, "{} cannot be followed: " + copy)
        return self._opaque(target, args, kwargs)

    def _is_worth_following(self, owner: Any, args: tuple[Any, ...]) -> bool:
        if owner is None:
            # A decorator passes the module on to the forward that it wraps.
            if any(_site_of(argument) or argument is self.module for argument in args):
                return True
        elif self.waiting or isinstance(owner, nn.Sequential) or hasattr(owner, "_abnkit"):
            return True
        return any(output_at(tensor) for tensor in tensors_among(*map(_stand_in, args)))

    def follow(
        self, copy: FunctionType, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        others = [w for w in self.waiting if not any(w is a for a in args)] if self.waiting else ()
        args = args if owner is None else (owner, *args)
        named = copy.__code__.co_argcount
        if len(args) > named:
            args = (*args[:named], *map(self.value, args[named:]))
        caller = self.module, self.may_resume
        self.module, self.may_resume = self.module if owner is None else owner, False
        try:
            with module_stack.running(owner):
                result = copy(*args, **kwargs, **{EVALUATOR: self})
        finally:
            self.module, self.may_resume = caller
        # The caller may have checked an operand already, when these were not yet waiting.
        for item in self.waiting and [w for w in self.waiting if w is not result]:
            if item not in others:
                self.value(item, "nothing reads its output")
        return result

    def _harmless(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.waiting and ("out" in kwargs or not self.is_data((args, kwargs))):
            return self._opaque(target, tuple(args), kwargs)
        return self.execute(target, args, kwargs)

    def _opaque(
        self,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        why: str = "{} comes next, and has no fused form",
    ) -> Any:
        if self.waiting:
            is_named = isinstance(target, (*_FUNCTIONS, MethodType, type))
            self.settle(why.replace("{}", (target if is_named else type(target)).__name__))
        return self.execute_foreign(target, [*map(self.value, args)], kwargs)

    def _known_function(
        self, bound: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if known.is_pure(function):
            values = [*map(self.value, args)]
            self.operand(getattr(function, "__self__", None) if known.is_method(function) else None)
            return self._harmless(function, values, kwargs)
        if function in known.LISTERS or known.is_listing_method(bound):
            values = [*map(self.value, args)]
            if all(map(self.is_container, values)) and self.is_data(kwargs):
                return self.listing(bound(*values, **kwargs))
        elif function in known.INSPECTORS and not kwargs:
            values = [*map(self.value, args)]
            if _only_looks(function, values):
                return function(*values)
        elif function in known.ADDS and len(args) == 2 and not kwargs:
            if any(map(_site_of, args)):
                return self.add(args[0], args[1], function in known.ADDS_IN_PLACE)
        elif function is F.batch_norm:
            return self._functional_norm(*args[:1], *map(self.value, args[1:]), **kwargs)
        elif function in FUNCTIONAL_SITES and args and is_converted_sample_norm(self.module):
            values = [self.value(args[0], "another norm follows"), *map(self.value, args[1:])]
            stock = partial(function, *values, **kwargs)
            return self._defer_group(
                FUNCTIONAL_SITES[function](self.module, stock, *values, **kwargs)
            )
        elif args and (site := _site_of(args[0])) is not None and self.is_data((args[1:], kwargs)):
            if function in known.PRELUS and len(args) == 2 and not kwargs:
                if site.activation is not IDENTITY or not self.slopes(site, args[1]):
                    return NotImplemented
                site.activation, site.slope = known.PRELU, args[1]
                return args[0]
            try:
                if function in known.DROPOUTS and known.drops_nothing(*args[1:], **kwargs):
                    return args[0]
                if function in known.ACTIVATIONS and site.activation is IDENTITY:
                    site.activation = known.ACTIVATIONS[function](*args[1:], **kwargs) or IDENTITY
                    return NotImplemented if site.activation is IDENTITY else args[0]
            except TypeError:
                pass  # torch will take these arguments, or say what is wrong with them
        return NotImplemented

    def _norm(self, norm: Any, item: Any) -> Any:
        fresh = type(item) is Deferred and item.fresh
        x = self.value(item, "another norm follows", last_reader=True)
        self.check_input(norm, x)
        return self._defer(norm._site(x), fresh)

    def _functional_norm(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        """`F.batch_norm` in a norm's own forward, or elsewhere on a sync norm's statistics."""
        fresh = type(input) is Deferred and input.fresh
        x = self.value(input, "another norm follows")
        site = functional_site(self.module, x, *args, **kwargs)
        if not isinstance(self.module, GuardedNorm):
            norms = (m for m in self.module.modules() if isinstance(m, GuardedNorm))
            mean = site.running.mean
            owners = [m for m in norms if m._synchronises() and m._statistics().mean is mean]
            if mean is None or not owners:
                return NotImplemented
            site.norm = owners[0]
        return self._defer(site, fresh) if self.is_own_call(site) else NotImplemented

    def _defer(self, site: Site, owns_input: bool) -> Any:
        if self.waiting and not self.is_data((site.x, site.weight, site.bias, *site.running)):
            self.settle("a norm that shares its statistics runs next")
        if not self.can_fuse(site.x):
            return self.compute(site, _NOT_ORDINARY, False)
        site.owns_input, site.is_fusable = owns_input, True
        self.waiting.append(item := Deferred(site))
        return item

    def _defer_group(self, site: GroupSite) -> Any:
        why = self.why_stock(site)
        if why is None:
            return self._defer(site, False)
        self.settle("a stock norm runs next")
        return self.compute(site, why, False)

    def execute(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return target(*args, **kwargs)

    def execute_foreign(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        exports = target is torch.to_dlpack  # type: ignore[attr-defined]  # no mode sees it
        if exports or not known.counts_its_writes(target):
            for tensor in tensors_among(args, kwargs):
                (before_exposure if exports else before_foreign_code)(tensor)
        return target(*args, **kwargs)

    def enter_observed(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.execute_foreign(target, args, kwargs)

    def meet_stock_sync_norm(self, norm: nn.Module) -> None:
        """`convert_sync_batchnorm` has put it in the place of a converted norm."""

    def check_input(self, norm: Any, x: Any) -> None:
        norm._check_input_dim(x)

    def addable(self, x: Any, other: Any, same_layout: bool) -> bool:
        """A sum has its first operand's layout, and a fused one has that of `x`."""
        # The fused layer saves its residual, so it has to learn of every write to it.
        guard = active_guard()
        if torch.is_grad_enabled() and (guard is None or not guard.applies()):
            return False
        with unguarded():
            if not is_ordinary(other) or is_parameter(other) or not self.is_no_statistic(other):
                return False
            if is_exposed(other):
                return False
            if (x.shape, x.dtype, x.device) != (other.shape, other.dtype, other.device):
                return False
            if other.is_inference() and torch.is_grad_enabled():
                return False  # autograd cannot save it
            return not same_layout or x.stride() == other.stride()

    def can_fuse(self, x: object) -> bool:
        return is_ordinary(x)

    def is_own_call(self, site: Site) -> bool:
        return site.is_plain()

    def why_stock(self, site: GroupSite) -> str | None:
        with unguarded():
            return site.why_stock() if is_ordinary(site.x) else _NOT_ORDINARY

    def is_like_input(self, site: Site) -> bool:
        return site.is_like_input()

    def slopes(self, site: Site, slope: Any) -> bool:
        return site.takes_slope(slope)

    def casts(self, site: Site, method: str, target: Any) -> bool:
        if method != "type_as":
            return site.takes_cast(target)
        is_near = type(target) is Tensor and target.device == site.x.device
        return is_near and site.takes_cast(target.dtype)


def _site_of(item: object) -> Site | None:
    return item.site if type(item) is Deferred else None


def _is_private(item: object) -> bool:
    return type(item) is Deferred and (item.fresh or item.site is not None)


def _stand_in(item: Any) -> Any:
    """A tensor with the shape, dtype and layout of `item`'s value."""
    if type(item) is not Deferred:
        return item
    return item.tensor if item.site is None else item.site.x


def _is_own_forward(function: object) -> bool:
    return type(function) is FunctionType and function in OWN_FORWARDS


def _only_looks(inspector: Any, values: list[Any]) -> bool:
    if inspector is super or len(values) < 2:
        return inspector is not type or len(values) == 1
    if inspector is isinstance:
        kinds = values[1] if type(values[1]) is tuple else values[1:]
        return all(type(kind) in (type, type(Tensor)) for kind in kinds)
    owner, name = values[:2]
    is_absent = harmless.is_absent(owner, name) and (inspector is hasattr or len(values) == 3)
    return inspector is not type and (is_absent or harmless.is_plain_attribute(owner, name))


def is_followable(function: Any) -> bool:
    if type(function) is not FunctionType or function in OWN_FORWARDS:
        return False
    file = function.__globals__.get("__name__", "")
    return file in known.FOLLOWED_FILES or not known.is_library(file)
