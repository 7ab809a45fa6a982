"""Finds which modules a method could use, from the names in its code. Nothing is run."""

import dis
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from abnkit.rewrite.bindings import installed_on
from abnkit.rewrite.converted_norms import is_norm

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LISTING = {"children", "named_children", "_modules", "getattr", "vars", "__dict__"}
_TENSOR_NAMES = {"torch", "weight", "bias", "running_mean", "running_var"}
_WALKING = {"modules", "named_modules", "get_submodule"}
_MANAGING = re.compile(r"init|reset|freeze|frozen|optimizer|decay|^train$|^eval$|^extra_repr$")


class Method(NamedTuple):
    function: Callable[..., Any]
    names: set[str]  # the names in its code, and in the functions and decorators that it uses
    called: set[nn.Module]  # the children that it calls by name
    reached: set[nn.Module]  # the modules that it could get hold of in any other way
    is_forward: bool  # whether it is `forward`, or a method that `forward` may call


def methods_of(module: nn.Module) -> list[Method]:
    """Lists its methods, but for PyTorch's own and those that only initialise or freeze layers."""
    functions = [(name, f) for name, f in _functions_of(module) if not _only_manages(name, f)]
    forwards = {name for name, _ in functions if name.startswith("forward") or name == "__call__"}
    for _ in functions:  # enough rounds to find what those call, however indirectly
        forwards.update(*(_names_in(f) for name, f in functions if name in forwards))
    return [_read(module, function, name in forwards) for name, function in functions]


def opened_containers(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that some code might index or slice, and not only call."""
    return {
        part
        for module in model.modules()
        for method in methods_of(module)
        if method.function is not nn.Sequential.forward
        for part in method.reached
    }


def assigned_attributes(method: Method) -> set[str]:
    return {i.argval for i in _instructions(method.function) if i.opname == "STORE_ATTR"}


def opcodes(method: Method) -> set[str]:
    return {instruction.opname for instruction in _instructions(method.function)}


def _functions_of(module: nn.Module) -> Iterator[tuple[str, FunctionType]]:
    if is_norm(module):
        return
    members = [(name, item) for kind in type(module).__mro__ for name, item in vars(kind).items()]
    if vars(module).get("forward") is not installed_on(module):
        members.append(("forward", vars(module).get("forward")))
    for name, member in members:
        function = _function_in(member)
        if not isinstance(function, FunctionType) or function is nn.Module.forward:
            continue
        is_torchs = str(inspect.unwrap(function).__module__).startswith("torch.")
        if not is_torchs or (name == "forward" and function is type(module).forward):
            yield name, function


def _function_in(member: Any) -> Any:
    """Returns the function inside a property, a partial method or a bound method."""
    parts = ("fget", "func", "__func__")
    return next((getattr(member, key) for key in parts if hasattr(member, key)), member)


def _only_manages(name: str, function: FunctionType) -> bool:
    """Whether a method only initialises or freezes layers. One that takes an input does more."""
    return name == "__init__" or not (_takes_input(function) or _MANAGING.search(name) is None)


def _takes_input(function: FunctionType) -> bool:
    code = inspect.unwrap(function).__code__
    required = code.co_argcount - len(inspect.unwrap(function).__defaults__ or ())
    return required > 1 or bool(code.co_flags & inspect.CO_VARARGS)


def _read(module: nn.Module, function: FunctionType, is_forward: bool) -> Method:
    names, children = _names_in(function), dict(module.named_children())
    code = inspect.unwrap(function).__code__
    instructions = list(_instructions(function))
    called, used, passes_self = set(), set(), False
    for index, (first, second) in enumerate(pairwise(instructions)):
        loaded = (
            first.argval[-1] if isinstance(first.argval, tuple) and first.argval else first.argval
        )
        is_self = first.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"))
        is_self = is_self and loaded in code.co_varnames[:1]
        if second.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            passes_self |= is_self and second.opname != "STORE_ATTR"
        elif is_self and _is_call(second):
            called.add(second.argval)
        elif not (is_self and instructions[index + 2].opname.endswith("_NONE")):
            used.add(second.argval)
    used |= names - {i.argval for i in instructions if i.opname in ("LOAD_ATTR", "LOAD_METHOD")}

    callees = {child for name, child in children.items() if name in called}
    # A method that gets no tensor, such as one that sets a flag on each child, computes nothing.
    if not (is_forward or callees or _takes_input(function) or names & _TENSOR_NAMES):
        return Method(function, names, set(), set(), is_forward)
    # A framework's base class, which has no forward, cannot know what the children compute.
    knows_children = (is_forward and _takes_input(function)) or _has_forward(module, function)
    is_listed = bool(names & _LISTING) or (is_forward and (passes_self or _lists(module, names)))
    found = [c for name, c in children.items() if name in used or (is_listed and knows_children)]
    for name in (used | called) & vars(module).keys():  # a plain list of layers, say
        found += _modules_in(vars(module)[name])
    if is_forward and names & _WALKING:
        found += [part for part in module.modules() if part is not module]
    reached: set[nn.Module] = set()
    while found:
        if (part := found.pop()) not in reached:
            reached.add(part)
            is_open = isinstance(part, _CONTAINERS) or bool(names & _LISTING)
            found += [child for name, child in part.named_children() if is_open or name in names]
    return Method(function, names, callees, reached, is_forward)


def _is_call(instruction: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):
        return bool((instruction.arg or 0) & 1)
    return instruction.opname == "LOAD_METHOD"


def _lists(module: nn.Module, names: set[str]) -> bool:
    return isinstance(module, nn.ModuleDict) and bool(names & {"items", "values"})


def _has_forward(module: nn.Module, function: FunctionType) -> bool:
    """Whether the class that defines `function` has a forward of its own, or inherits one."""
    owners = (k for k in type(module).__mro__ if function in map(_function_in, vars(k).values()))
    return (
        getattr(next(owners, type(module)), "forward", nn.Module.forward) is not nn.Module.forward
    )


def _modules_in(item: object, depth: int = 3) -> list[nn.Module]:
    if isinstance(item, nn.Module):
        return [item]
    if not depth or not isinstance(item, list | tuple | set | dict):
        return []
    parts = item.values() if isinstance(item, dict) else item
    return [module for part in parts for module in _modules_in(part, depth - 1)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _instructions(function: Callable[..., Any]) -> Iterator[dis.Instruction]:
    for code in _codes(inspect.unwrap(function).__code__):
        yield from dis.get_instructions(code)


def _names_in(function: FunctionType) -> set[str]:
    inner = inspect.unwrap(function)
    names = {name for code in _codes(inner.__code__) for name in code.co_names}
    helpers = [inner.__globals__.get(name) for name in names]
    for helper in helpers:
        if isinstance(helper, FunctionType) and helper.__module__ == inner.__module__:
            names.update(*(code.co_names for code in _codes(inspect.unwrap(helper).__code__)))
    return names
