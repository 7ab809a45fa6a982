"""What modules do with abstract values, and which uses of a convolution or a norm that shows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from abnkit.nn import ABN
from abnkit.rewrite._private import BatchNorm, children_of, forward_hooks_of, is_observed
from abnkit.rewrite.fusion import known
from abnkit.rewrite.fusion.bindings import BoundForward
from abnkit.rewrite.fusion.sources import nested_codes
from abnkit.rewrite.usage.interpreter import Interpreter
from abnkit.rewrite.usage.values import (
    UNKNOWN,
    Arguments,
    Items,
    Known,
    Value,
)

_CONVOLUTIONS = known.CONVOLUTIONS + known.TRANSPOSED
_DESCRIPTIONS = {"dtype", "device", "shape", "ndim", "size", "dim", "is_cuda", "requires_grad"}
_LISTING = {"children", "named_children", "keys", "values", "items"}
_TRAVERSING = {"modules", "named_modules"}
_GATHERING = {"parameters", "named_parameters", "buffers", "named_buffers", "state_dict"}
_MANAGING = {"train", "eval", "to", "float", "half", "double", "cuda", "cpu", "requires_grad_"}
_MANAGING |= {"zero_grad", "register_buffer", "bfloat16"}


@dataclass(eq=False)
class _ConvOutput:
    module: nn.Module
    is_read: bool = False


@dataclass(eq=False)
class _Weights:
    """One or all of the tensors in a module."""

    module: nn.Module


@dataclass
class Findings:
    pairs: set[tuple[nn.Module, nn.Module]] = field(default_factory=set)
    shared: set[nn.Module] = field(default_factory=set)  # used otherwise than in a pair
    opened: set[nn.Module] = field(default_factory=set)  # used otherwise than by a call
    with_residual: set[nn.Module] = field(default_factory=set)
    reached: set[tuple[nn.Module, object]] = field(default_factory=set)  # and the method


def is_norm(module: object) -> bool:
    return isinstance(module, BatchNorm | ABN)


def names_in(function: Any) -> set[str]:
    codes = (function.__code__, *nested_codes(function.__code__))
    return {name for code in codes for name in code.co_names}


class LayerReader(Interpreter):
    def __init__(
        self, root: nn.Module, changing: set[object], is_forward: bool, takes_input: bool
    ) -> None:
        super().__init__(changing)
        self.found, self._root = Findings(), root
        self.runs_layers = self.reads_weights = False
        self._is_forward = is_forward
        self._lists_only = not takes_input  # then it may list the whole model, for an optimizer

    def enter(self, callee: Any) -> Value:
        try:
            return self.call((Known(callee),), Arguments([], {}, UNKNOWN))
        except RecursionError:  # also raised when there are too many paths
            self.escape((Known(self._root),))
            return UNKNOWN

    def escape_one(self, item: Any) -> None:
        if isinstance(item, _ConvOutput):
            self.found.shared.add(item.module)
        elif isinstance(item, _Weights):
            self.found.shared.update(item.module.modules())
        else:
            for module in _modules_in(item.value, set()):
                self.found.shared.update(module.modules())
                self.found.opened.update(module.modules())

    def matters(self, item: Any) -> bool:
        return not isinstance(item, Known) or any(_modules_in(item.value, set()))

    def is_single_use(self, item: Any) -> bool:
        return isinstance(item, _ConvOutput)

    def attribute(self, item: Any, name: str) -> Value:
        if isinstance(item, _ConvOutput | _Weights) and name in _DESCRIPTIONS:
            return UNKNOWN
        module = item.value if isinstance(item, Known) else None
        if not isinstance(module, nn.Module):
            return super().attribute(item, name)
        if name == "_modules":
            self.found.opened.add(module)
        is_conv = type(module) in _CONVOLUTIONS
        if is_conv and name == "weight":
            self.reads_weights = True
            return (_Weights(module),)
        if name in _MANAGING | {"training"}:
            return super().attribute(item, name)
        if is_norm(module) or (is_conv and (name == "bias" or name not in vars(module))):
            self.reads_weights |= name != "num_features"
            self.escape_one(item)
        elif name == "_parameters":
            return (_Weights(module),)
        return super().attribute(item, name)

    def members(self, owner: Any) -> Value:
        if not isinstance(owner, nn.Module) or is_norm(owner) or type(owner) in _CONVOLUTIONS:
            return super().members(owner)
        plain = [value for name, value in vars(owner).items() if not name.startswith("_")]
        return (*map(Known, (*children_of(owner).values(), *plain)), *UNKNOWN)

    def items(self, item: Any) -> Items:
        if isinstance(item, _Weights):
            return Items([(item,)], is_exact=False)
        if isinstance(item, Known) and isinstance(item.value, nn.Module):
            self.found.opened.add(item.value)
        return super().items(item)

    def is_instance(self, value: Any, kinds: Any) -> bool:
        answer = isinstance(value, kinds)
        if is_norm(value) and (answer or issubclass(nn.Identity, kinds)):
            self.escape_one(Known(value))
        return answer

    def call_known(self, callee: Any, arguments: Arguments) -> Value:
        if isinstance(callee, nn.Module):
            return self._call_module(callee, arguments)
        if isinstance(callee, BoundForward):
            callee = callee.original(callee.owner())
        if callee is checkpoint and arguments.positional:
            function, *rest = arguments.positional
            return self.call(function, Arguments(rest, arguments.keywords, arguments.rest))
        owner = getattr(callee, "__self__", None)
        if isinstance(callee, MethodType) and isinstance(owner, nn.Module):
            self.found.reached.add((owner, callee.__func__))
            if known.is_library(str(callee.__module__)):
                return self._call_library_method(owner, callee.__name__, arguments)
        return super().call_known(callee, arguments)

    def unwrapped(self, function: Any) -> Any:
        """PyTorch's decorators only set a mode."""
        while known.is_library(function.__globals__.get("__name__", "")):
            if not isinstance(getattr(function, "__wrapped__", None), FunctionType):
                break
            function = function.__wrapped__
        return function

    def will_store(self, name: str, old: Value) -> None:
        # Replacing a layer makes another model, unless forward does it. Checkpointing does not.
        is_layer = any(isinstance(getattr(item, "value", None), nn.Module) for item in old)
        if self._is_forward or not (is_layer or "checkpoint" in name):
            super().will_store(name, old)

    def _call_module(self, module: nn.Module, arguments: Arguments) -> Value:
        self.runs_layers = True
        self.found.reached.add((module, None))
        call = type(module).__call__
        if not known.is_library(str(call.__module__)):
            return self.call_known(MethodType(call, module), arguments)
        return self._call_with_hooks(module, arguments)

    def _call_with_hooks(self, module: nn.Module, arguments: Arguments) -> Value:
        if is_observed(module):
            self.escape(arguments.all())
            for hook in forward_hooks_of(module):
                self.escape(self.call((Known(hook),), Arguments([(Known(module),)], {}, UNKNOWN)))
        if "forward" in vars(module):
            forward = module.forward
            if isinstance(forward, BoundForward):
                forward = forward.original(forward.owner(module))
            result = self.call((Known(forward),), arguments)
        elif is_norm(module):
            result = self._call_norm(module, arguments)
        else:
            result = self.call_known(module.forward, arguments)
        if is_observed(module):
            self.escape(result)
            self.found.shared.add(module)
        return result

    def _call_norm(self, norm: nn.Module, arguments: Arguments) -> Value:
        x, *rest = arguments.positional or [UNKNOWN]
        if rest or arguments.keywords or arguments.rest:
            self.found.with_residual.add(norm)
            self.escape(Arguments(rest, arguments.keywords, arguments.rest).all())
        for item in x:
            # A second call would get the very tensor of the first, which may write to it.
            if isinstance(item, _ConvOutput) and not item.is_read:
                item.is_read = True
                self.found.pairs.add((item.module, norm))
            else:
                self.found.shared.add(norm)
                self.escape((item,))
        return UNKNOWN

    def _call_library_method(self, module: nn.Module, name: str, arguments: Arguments) -> Value:
        if name == nn.Module.__call__.__name__:
            return self._call_with_hooks(module, arguments)
        self.runs_layers |= name.endswith("_hook")
        if name == "forward":
            return self._library_forward(module, arguments)
        self.escape(arguments.all())
        if name in _TRAVERSING | _GATHERING and self._lists_only:
            return UNKNOWN
        if name in _GATHERING:
            return (_Weights(module),)
        if name in _LISTING | _TRAVERSING:
            self.found.opened.add(module)
            return (Items([(Known(item),) for item in getattr(module, name)()]),)
        if name not in _MANAGING:
            self.escape_one(Known(module))
        return (Known(module),) if name in _MANAGING else UNKNOWN

    def _library_forward(self, module: nn.Module, arguments: Arguments) -> Value:
        only = arguments.positional[0] if len(arguments.positional) == 1 else None
        if only is not None and isinstance(module, nn.Identity):
            return only
        if only is None or not isinstance(module, nn.Sequential):
            self.escape(arguments.all())
        if isinstance(module, nn.Sequential):
            value = only or UNKNOWN
            for child in children_of(module).values():
                value = self._call_module(child, Arguments([value], {}))
            return value
        if type(module) in _CONVOLUTIONS:
            return (_ConvOutput(module),)
        if is_norm(module):
            self.escape_one(Known(module))
        for child in module.children():  # a wrapper, such as DataParallel
            self.escape(self._call_module(child, Arguments([], {}, UNKNOWN)))
        return UNKNOWN


def _modules_in(value: Any, seen: set[int]) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif id(value) not in seen and not isinstance(value, Tensor | type | type(nn) | FunctionType):
        seen.add(id(value))
        parts: list[Any] = [*getattr(value, "__dict__", {}).values()]
        if isinstance(value, list | tuple | set | dict):
            parts += value.values() if isinstance(value, dict) else value
        elif isinstance(value, partial):
            parts += value.func, value.args, value.keywords
        elif isinstance(value, MethodType | BoundForward | super):
            parts.append(getattr(value, "__self__"))  # noqa: B009
        for part in parts:
            yield from _modules_in(part, seen)
