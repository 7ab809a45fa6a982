"""`keep_float32` makes some modules compute in float32 inside a 16-bit model."""

import difflib
import inspect
import threading
import warnings
import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import pairwise
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit._torch_private import never_compiled
from abnkit.precision._private import APPLY, remove_forward_hooks
from abnkit.precision.casting import HALVES, REGION, recast, refuse_under_ddp, suspend_boundary
from abnkit.precision.trees import tensors_of
from abnkit.precision.wrappers import callable_parts, check_is_module, hook_call, unwrapped

Model = TypeVar("Model", bound=nn.Module)


def keep_float32(model: Model, names: str | Iterable[str]) -> Model:
    """Makes the named modules, with all that is in them, compute in float32. Returns `model`.

    They run with autocast off, on float32 inputs, and any 16-bit weights of theirs become float32.
    Under autocast their results stay float32. In a 16-bit model they are cast back, unless the
    next module of a Sequential is kept too. A later cast of the model leaves them in float32, so
    call this first if a buffer must not be rounded. `abnkit.revert` undoes it.

    Args:
        names: names from `named_modules()`, or patterns such as "*.attention". "" is the model.
    """
    check_is_module("keep_float32", model)
    chosen = [part for module in _modules_named(model, names) for part in callable_parts(module)]
    earlier = [module for module in model.modules() if REGION in vars(module)]
    kept = _outermost(model, {*chosen, *earlier})
    _check(model, kept)
    dtypes = [vars(module)[REGION].outside for module in earlier]
    dtypes += [tensor.dtype for tensor in (*model.parameters(), *model.buffers())]
    outside = next((dtype for dtype in dtypes if dtype in HALVES), None)
    for module in kept:
        if REGION not in vars(module):
            Float32Region(module, outside)
        for name in (APPLY, *_own_methods(type(module))):
            vars(module).setdefault(name, KeptMethod(module, name))
    for sequence in (m for m in model.modules() if isinstance(m, nn.Sequential)):
        for first, second in pairwise(sequence):
            if first in kept and second in kept:
                vars(first)[REGION].hands_on = vars(second)[REGION].takes_over = True
    return model


class _Entered(threading.local):
    def __init__(self) -> None:
        # Each running call has the devices whose autocast it turned off, and its result's dtype.
        self.calls: list[tuple[list[str], torch.dtype | None]] = []


_entered = _Entered()


def in_float32_region() -> bool:
    return bool(_entered.calls)


@pickled_stably
class KeptMethod:
    """Makes a method such as `generate` run in float32, though it fires no hook of its module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        # A strong reference would make a cycle, which holds the weights after `del model`.
        self.module, self._name = weakref.ref(module), name

    @property
    def __wrapped__(self) -> Any:
        module = self.module()
        return MethodType(getattr(type(module), self._name), module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self.__wrapped__
        module, region = method.__self__, vars(method.__self__)[REGION]
        if self._name == APPLY:
            return region.apply(method, *args, **kwargs)
        args, kwargs = region.before_part(module, args, kwargs) or (args, kwargs)
        result = None
        try:
            result = method(*args, **kwargs)
        finally:
            cast = region.after_part(module, args, result)
        return result if cast is None else cast

    def __getattr__(self, name: str) -> Any:
        """Passes on the method's name and code, which libraries inspect."""
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptMethod, (self.module(), self._name)


@pickled_stably
class Float32Region:
    """Keeps one module in float32 with hooks, which survive copying, pickling and `convert`."""

    _part_hooks: tuple[int, ...] = ()  # These are the ids of the hooks on its submodules.
    # These say whether the next, or the previous, module of a Sequential is kept too.
    hands_on = takes_over = False

    def __init__(self, module: nn.Module, outside: torch.dtype | None) -> None:
        self.outside = outside  # This is the dtype of the rest of the model, if that is 16-bit.
        self._narrow: dict[str, torch.dtype] = {}  # `revert` gives each tensor back this dtype.
        for path, part in module.named_modules():
            if (inner := vars(part).get(REGION)) is not None:
                self._narrow |= {f"{path}.{key}": was for key, was in inner._narrow.items()}
                inner._unhook(part)
            suspend_boundary(part, True)
        for name, tensor in _tensors(module):
            if tensor.dtype in HALVES:
                self._narrow[name] = tensor.dtype
                _cast(tensor, torch.float32)
        vars(module)[REGION] = self
        self._handles = hook_call(module, self.before, self.after)
        for part in list(module.modules())[1:]:  # `generate` calls the encoder directly.
            if not isinstance(part, torch.jit.ScriptModule):
                handles = hook_call(part, self.before_part, self.after_part)
                self._part_hooks += tuple(handle.id for handle in handles)

    @never_compiled  # The compiler would not switch autocast off.
    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        for name, method in _kept_methods(module):
            if method.module() is not module:  # The module is a replica or a shallow copy.
                vars(module)[name] = KeptMethod(module, name)
        batch = self._enter((args, kwargs), is_forward=True)
        if any(weight.dtype in HALVES for weight in module.parameters(recurse=False)):
            raise RuntimeError(
                f"this {type(module).__name__} is kept in float32, but a weight of it has been "
                "cast to 16 bits since. If another module shares that weight, keep that one too."
            )
        return batch

    @never_compiled
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not _entered.calls:  # An earlier hook has raised.
            return None
        casting, dtype = _entered.calls.pop()
        for device in casting:
            torch.set_autocast_enabled(device, True)
        return None if dtype is None else recast(output, (torch.float32,), dtype)

    def before_part(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Enters float32 for a submodule or a method that is called from outside the module."""
        if torch.compiler.is_compiling():  # A graph break at each submodule would be slow.
            return None
        if not in_float32_region():
            return self._enter((args, kwargs), is_forward=False)
        _entered.calls.append(([], None))
        return None

    def after_part(self, module: nn.Module, args: Any, output: Any) -> Any:
        return None if torch.compiler.is_compiling() else self.after(module, args, output)

    def _enter(self, batch: Any, is_forward: bool) -> Any:
        given = [x.dtype for x in tensors_of(batch) if x.is_floating_point()]
        casting = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        default = self.outside if is_forward and (self.takes_over or not given) else None
        result = next((dtype for dtype in given if dtype in HALVES), default)
        stays_wide = casting or (is_forward and self.hands_on)
        _entered.calls.append((casting, None if stays_wide else result))
        for device in casting:
            torch.set_autocast_enabled(device, False)
        return recast(batch, HALVES, torch.float32)

    def apply(self, method: Any, change: Any, *args: Any, **kwargs: Any) -> Any:
        """Moves or casts the module as `change` says, except that float32 never becomes 16 bits."""
        dtype = change(torch.empty(0, dtype=self.outside or torch.float32)).dtype
        if dtype != (self.outside or torch.float32):
            self.note_cast(method.__self__, dtype, staying=[])

        def without_rounding(tensor: Tensor) -> Any:
            new = change(tensor)
            return tensor.to(new.device, torch.float32) if new.dtype in HALVES else new

        return method(without_rounding, *args, **kwargs)

    def note_cast(self, module: nn.Module, dtype: torch.dtype, staying: list[nn.Module]) -> None:
        """Notes the dtype that the rest of the model is cast to, so that `revert` can apply it.

        `staying` are the norms that this cast leaves in float32.
        """
        self.outside = dtype if dtype in HALVES else None
        wide = {id(tensor) for norm in staying for _, tensor in _tensors(norm)}
        names = [n for n, x in _tensors(module) if x.is_floating_point() and id(x) not in wide]
        self._narrow = {} if self.outside is None else dict.fromkeys(names, dtype)

    def release(self, module: nn.Module) -> None:
        """Undoes `keep_float32`, except in a layer whose values no longer fit in 16 bits."""
        self._unhook(module)
        for path, part in module.named_modules():
            suspend_boundary(part, False)
            named = _tensors(part, path, recurse=False)
            narrow = [(x, self._narrow[name]) for name, x in named if name in self._narrow]
            if any((x.isfinite() != x.to(dtype).isfinite()).any() for x, dtype in narrow):
                kind = type(part).__name__
                warnings.warn(f"A {kind} stays in float32: it has outgrown 16 bits.", stacklevel=3)
                continue
            for tensor, dtype in narrow:
                _cast(tensor, dtype)

    def _unhook(self, module: nn.Module) -> None:
        keys = {*self._part_hooks, *(handle.id for handle in self._handles)}
        for part in module.modules():
            remove_forward_hooks(part, keys)
        for name, _ in _kept_methods(module):
            del vars(module)[name]
        del vars(module)[REGION]


def _own_methods(kind: type) -> list[str]:
    """Returns the public methods that a class adds to those of `nn.Module`."""
    names = (name for name in dir(kind) if not (name.startswith("_") or hasattr(nn.Module, name)))
    methods = {name: inspect.getattr_static(kind, name) for name in names}
    functions = {name: x for name, x in methods.items() if inspect.isfunction(x)}
    return [name for name, x in functions.items() if not x.__module__.startswith("torch.")]


def _kept_methods(module: nn.Module) -> list[tuple[str, KeptMethod]]:
    return [(name, value) for name, value in vars(module).items() if type(value) is KeptMethod]


def _modules_named(model: nn.Module, names: str | Iterable[str]) -> list[nn.Module]:
    """Returns the matching modules. A name may leave out a wrapper such as DDP."""
    patterns = [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
    known = dict(model.named_modules(remove_duplicate=False))
    known |= dict(unwrapped(model).named_modules(remove_duplicate=False))
    found = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"keep_float32 takes modules' names, got a {type(pattern).__name__}")
        matches = [pattern] if pattern in known else [n for n in known if fnmatchcase(n, pattern)]
        if not matches:
            close = [name for name in known if name.endswith(f".{pattern}")][:1]
            close = close or difflib.get_close_matches(pattern, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else "See model.named_modules()."
            raise ValueError(f"keep_float32: no module matches {pattern!r}. {hint}")
        found += [known[name] for name in matches]
    return found


def _outermost(module: nn.Module, chosen: set[nn.Module]) -> list[nn.Module]:
    if module in chosen:
        return [module]
    return [*dict.fromkeys(m for child in module.children() for m in _outermost(child, chosen))]


def _check(model: nn.Module, kept: list[nn.Module]) -> None:
    inside = {part for module in kept for part in module.modules()}
    widened = {x for module in kept for _, x in _tensors(module) if x.dtype in HALVES}
    refuse_under_ddp(model, widened, "keep_float32")
    for name, module in model.named_modules():
        if module in kept and isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"keep_float32: {name!r} is scripted. Name the module that calls it.")
        shares = any(x in widened for _, x in _tensors(module, recurse=False))
        if shares and module not in inside:
            raise ValueError(
                f"keep_float32: {name!r} shares a 16-bit weight with one of these modules. "
                "Name it too."
            )


def _tensors(module: nn.Module, path: str = "", recurse: bool = True) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(path, recurse), *module.named_buffers(path, recurse)]


def _cast(tensor: Tensor, dtype: torch.dtype) -> None:
    """Casts a tensor in place, as `Module.to` does, so that an optimizer keeps hold of it."""
    grad, tensor.grad = tensor.grad, None
    tensor.data = tensor.data.to(dtype)
    tensor.grad = None if grad is None else grad.to(dtype)
