"""Gives a norm a subclass of its class, under the same name, in a way that can be undone."""

import copyreg
import inspect
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from abnkit._pickles import stable
from abnkit.rewrite.fusion.bindings import installed_on

Class = type[nn.Module]
Extension = Callable[[Class], Class]  # a named function, so that it can be pickled

_made: dict[tuple[Class, Extension], Class] = {}
_recipes: dict[type, tuple[Class, Extension]] = {}


def extended(base: Class, extension: Extension) -> Class:
    """`extension(base)`, made once, with instances that can be copied and pickled."""
    if (base, extension) not in _made:
        made: Any = extension(base)

        def reduce(self: nn.Module, protocol: int) -> Any:
            reduced = stable(super(made, self).__reduce_ex__(max(protocol, 2)))
            if reduced[:2] == stable((copyreg.__newobj__, (made,))):  # type: ignore[attr-defined]
                return stable((blank, (base, extension), *reduced[2:]))
            return reduced

        made.__reduce_ex__ = reduce
        _made[base, extension], _recipes[made] = made, (base, extension)
    return _made[base, extension]


def blank(base: Class, extension: Extension) -> nn.Module:
    """An instance for a pickle to fill."""
    if extension.__name__ == "as_caller":
        return cast(nn.Module, extension(base))
    made = extended(base, extension)
    return made.__new__(made)


def why_class_stays(module: nn.Module) -> str | None:
    if why := why_forward_stays(module):
        return why
    # These two change a module's class themselves.
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, then convert it"
    if nn.utils.parametrize.is_parametrized(module):
        return "it is parametrized"
    for name, method in inspect.getmembers_static(type(module), inspect.isfunction):
        names = set(method.__code__.co_names)
        is_torchs = method.__module__.startswith("torch.")
        if (
            "super" in names
            and names & {"__class__", "type"}
            and name != "__init__"
            and not is_torchs
        ):
            return f"its {name} may call super(self.__class__, self), which a subclass would break"
    return None


def why_forward_stays(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is scripted"
    if "forward" in vars(module) and installed_on(module) is None:
        return "its forward has been replaced on the instance"
    if not isinstance(inspect.getattr_static(type(module), "forward"), types.FunctionType):
        return "its forward is not a Python method"
    return "it is quantized" if type(module).__module__.startswith("torch.ao.") else None


def subclass(like: Class, *bases: type) -> Class:
    names = {key: getattr(like, key) for key in ("__module__", "__qualname__", "__doc__")}
    return types.new_class(like.__name__, bases, exec_body=lambda body: body.update(names))


def original_class(module: nn.Module) -> Class:
    recipe = _recipes.get(type(module))
    return type(module) if recipe is None else recipe[0]


def set_class(module: nn.Module, new: type) -> None:
    object.__setattr__(module, "__class__", new)
