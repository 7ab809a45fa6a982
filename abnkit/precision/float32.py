"""Lets a function that takes only float32 work in a 16-bit model."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from abnkit._torch_private import never_compiled, version
from abnkit.precision.casting import HALVES
from abnkit.precision.trees import map_tensors, tensors_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MARK = "abnkit.float32_op"


def float32_op(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps `fn` so that it, and its backward, see float32 and no autocast.

    Its 16-bit tensor arguments are cast to float32, also inside tuples, lists, dicts and
    dataclasses. Its float32 results are cast to the dtype of the first of them, and stay float32
    if there is none. Each gradient has its tensor's dtype. Weights must be passed as arguments.

        sparse_conv = abnkit.float32_op(SparseConvFunction.apply)
    """
    if isinstance(fn, nn.Module):
        raise TypeError(
            f"abnkit.float32_op wraps a function, and would hide the parameters of this "
            f"{type(fn).__name__} from the model. Wrap the function that its forward calls"
        )
    given: Any = fn
    if isinstance(given, type) and issubclass(given, torch.autograd.Function):
        return float32_op(given.apply)
    if not callable(fn):
        raise TypeError(f"abnkit.float32_op takes a function, got {type(fn).__name__}")

    @functools.wraps(fn)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        tensors = tensors_of((args, kwargs))
        places = ["cpu", "cuda", *(tensor.device.type for tensor in tensors)]
        casting = [place for place in dict.fromkeys(places) if _autocasts(place)]
        if not casting and not any(tensor.dtype in HALVES for tensor in tensors):
            return fn(*args, **kwargs)
        result: Result = _call_in_float32(fn, args, kwargs, tensors, casting)
        return result

    return wrapped


def _autocasts(device_type: str) -> bool:
    # The compiler of torch 2.11 cannot trace is_autocast_available.
    available = device_type in ("cpu", "cuda") or torch.amp.is_autocast_available(device_type)
    return available and torch.is_autocast_enabled(device_type)


# The compiler would trace the backward of `fn` under the caller's autocast.
@never_compiled
def _call_in_float32(
    fn: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor], casting: list[str]
) -> Any:
    halves = {id(tensor): tensor for tensor in tensors if tensor.dtype in HALVES}
    copies = {key: _widened(tensor) for key, tensor in halves.items()}
    versions = {key: version(wide) for key, wide in copies.items()}
    args, kwargs = map_tensors((args, kwargs), lambda tensor: copies.get(id(tensor), tensor))
    with ExitStack() as stack:
        for device_type in casting:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        result = fn(*args, **kwargs)
    _keep_autocast_from_backward([*tensors_of(result), *copies.values()], tensors, casting)

    for key, wide in copies.items():
        if version(wide) != versions[key]:
            halves[key].copy_(wide)
    if not halves:
        return result
    dtype = next(iter(halves.values())).dtype
    # If `fn` returns one of its arguments, the caller gets its own tensor back.
    originals = {id(copies.get(id(tensor), tensor)): tensor for tensor in tensors}

    @functools.cache
    def narrowed(tensor: Tensor) -> Tensor:
        if id(tensor) in originals:
            return originals[id(tensor)]
        return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor

    return map_tensors(result, narrowed)


def _widened(tensor: Tensor) -> Tensor:
    if not torch.is_inference_mode_enabled():
        return tensor.float()
    with torch.inference_mode(False), torch.no_grad():  # An inference tensor has no version.
        return tensor.float()


def _keep_autocast_from_backward(
    results: list[Tensor], inputs: list[Tensor], casting: list[str]
) -> None:
    """Turns autocast off in these nodes' backward. Autograd turns it on again after each."""

    def switch_off(_: object) -> None:
        for device_type in casting:
            torch.set_autocast_enabled(device_type, False)

    earlier = {tensor.grad_fn for tensor in inputs}
    nodes: list[Any] = [tensor.grad_fn for tensor in results] if casting else []
    while nodes:
        node = nodes.pop()
        if node is None or node in earlier or not node.next_functions or _MARK in node.metadata:
            continue
        node.metadata[_MARK] = True
        node.register_prehook(switch_off)
        nodes.extend(parent for parent, _ in node.next_functions)
