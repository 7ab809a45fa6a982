"""Gives one module another `forward`, and leaves its class alone.

A bound method would not do. It would keep its module in a cycle, and so on the GPU after `del`,
and it would stay bound to the original in a replica or a shallow copy.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, ClassVar

import torch
from torch import nn

from abnkit._pickles import stable
from abnkit.rewrite._private import REPLICATE, module_that_calls

_REDUCE = "__reduce_ex__"


class BoundForward:
    """Stands in a module's `forward`, and calls `enter`, which a subclass defines."""

    __slots__ = ("__weakref__", "_class", "_module", "_state", "memory")
    # Pickles name this class, in place of a variant that `of` made.
    base: ClassVar[type["BoundForward"]]
    _variants: ClassVar["weakref.WeakKeyDictionary[type, type]"]

    def __init_subclass__(cls) -> None:
        cls._variants = weakref.WeakKeyDictionary()

    def __init__(self, module: nn.Module) -> None:
        self._class, self._state = type(module), vars(module)
        state = self._state
        self._module = weakref.ref(module, lambda _: _remove_from(state))
        self.memory: dict[str, Any] = {}  # replicas share it, and copies start afresh

    @classmethod
    def of(cls, module: nn.Module) -> "BoundForward":
        """Makes a forward for the module, with a code object for the module's class alone.

        `torch.compile` limits the number of graphs for each code object.
        """
        if type(module) not in cls._variants:
            call = FunctionType(cls.__call__.__code__.replace(), globals())
            body = {"__call__": call, "__slots__": (), "base": cls}
            body["__module__"] = getattr(type(module).forward, "__module__", None)
            cls._variants[type(module)] = type(cls.__name__, (cls,), body)
        return cls._variants[type(module)](module)  # type: ignore[no-any-return]

    @classmethod
    def install(cls, module: nn.Module) -> "BoundForward":
        forward = getattr(cls, "base", cls).of(module)
        own = {"forward": forward, REPLICATE: forward.replicate, _REDUCE: forward.reduce_module}
        vars(module).update(own | forward.methods_for(module))
        return forward

    def methods_for(self, module: nn.Module) -> dict[str, Any]:
        """Returns, by name, this object's methods that replace others of the module's."""
        return {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(self).enter_compiled(self._module(), args, kwargs)
        caller, module = module_that_calls(), self._module()
        if caller is not module or module is None:
            module = self.owner(caller)
        if vars(module) is not self._state and vars(module).get("forward") is self:
            # The module has taken over another module's attributes, and so needs its own forward.
            return self.install(module).enter(module, args, kwargs)
        return self.enter(module, args, kwargs)

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @staticmethod
    def enter_compiled(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return type(module).forward(module, *args, **kwargs)

    def owner(self, caller: object = None) -> nn.Module:
        """Returns the module to run, which is `caller` if that has taken over its attributes."""
        module = self._module()
        if caller is not module and isinstance(caller, nn.Module) and installed_on(caller) is self:
            return caller
        if module is None:  # The module has been freed, but something kept its forward.
            module = object.__new__(self._class)
            object.__setattr__(module, "__dict__", self._state)
        return module

    def replicate(self) -> nn.Module:
        module = self.owner(module_that_calls())
        replica: nn.Module = getattr(type(module), REPLICATE)(module)
        if vars(replica).get("forward") is self:
            self.install(replica).memory = self.memory
        return replica

    def reduce_module(self, protocol: int) -> Any:
        """Pickles or copies the module. The copy gets its own forward before its state."""
        module = self.owner(module_that_calls())
        # Another tool has wrapped this forward since, so the module is copied in the usual way.
        if vars(module).get("forward") is not self:
            return type(module).__reduce_ex__(module, protocol)
        bare: Any = object.__new__(type(module))
        vars(bare).update(vars(module))
        _remove_from(vars(bare))
        make, arguments, *rest = bare.__reduce_ex__(max(protocol, 2))
        return stable((made_again, (self.base, make, arguments), *rest))

    def __reduce__(self) -> Any:
        """Has a copy install itself, since a class's own way to copy may drop attributes."""
        settings = self._state.get("_abnkit") if self._state.get("forward") is self else None
        return stable((bound_again, (self.base, self.owner(), settings)))

    @property
    def __wrapped__(self) -> Any:
        return MethodType(type(module := self.owner()).forward, module)

    @property
    def __func__(self) -> Any:
        """Gives a plain function, since some tools wrap a method's function and bind that."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self.enter(module, args, kwargs)

        return functools.wraps(self._class.forward)(forward)

    def __getattr__(self, name: str) -> Any:
        if name in (*BoundForward.__slots__, "__deepcopy__", "__dict__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


def installed_on(module: nn.Module) -> BoundForward | None:
    """Returns abnkit's forward on the module, also if another tool has wrapped it since."""
    return getattr(vars(module).get(REPLICATE), "__self__", None)


def uninstall(module: nn.Module) -> None:
    _remove_from(vars(module))


def _remove_from(state: dict[str, Any]) -> None:
    forward = getattr(state.pop(REPLICATE, None), "__self__", None)
    if forward is not None:
        for name, value in list(state.items()):
            if value is forward or (type(value) is MethodType and value.__self__ is forward):
                del state[name]


def bound_again(kind: type[BoundForward], module: nn.Module, settings: object) -> BoundForward:
    if settings is None:
        return kind.of(module)
    vars(module)["_abnkit"] = settings
    return kind.install(module)


def made_again(
    kind: type[BoundForward], make: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    kind.install(module := make(*arguments))
    return module
