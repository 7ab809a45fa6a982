"""The PyTorch functions whose effects the evaluator knows."""

import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodDescriptorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ActivationCall(NamedTuple):
    name: str
    param: float | None = None
    inplace: bool = False


def _sloped(name: str, param: object, inplace: bool) -> ActivationCall | None:
    if isinstance(param, int | float) and 0 <= param < math.inf:
        return ActivationCall(name, float(param), inplace)
    return None


def _hardtanh(
    min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> ActivationCall | None:
    return ActivationCall("relu6") if (min_val, max_val) == (0, 6) else None


def _plain(name: str) -> Callable[..., ActivationCall]:
    activation = ActivationCall(name)
    return lambda inplace=False: activation


# Each takes what its function takes after the input, and gives None where no kernel matches.
ACTIVATIONS: dict[object, Callable[..., ActivationCall | None]] = {
    **dict.fromkeys([F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], _plain("relu")),
    **{getattr(F, name): _plain(name) for name in ("relu6", "silu", "hardswish", "mish")},
    F.hardtanh: _hardtanh,
    F.hardtanh_: _hardtanh,
    F.gelu: lambda approximate="none": ActivationCall("gelu") if approximate == "none" else None,
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: _sloped(
        "leaky_relu", negative_slope, inplace
    ),
    F.leaky_relu_: lambda negative_slope=0.01: _sloped("leaky_relu", negative_slope, True),
    F.elu: lambda alpha=1.0, inplace=False: _sloped("elu", alpha, inplace),
    F.elu_: lambda alpha=1.0: _sloped("elu", alpha, True),
}

# Each layer's forward calls this function of `F`, with its input and these attributes.
ACTIVATION_LAYERS: dict[type, tuple[Any, str, tuple[str, ...]]] = {
    layer: (layer.forward, function, tuple(attributes))
    for layer, function, *attributes in (
        (nn.ReLU, "relu", "inplace"),
        (nn.ReLU6, "hardtanh", "min_val", "max_val", "inplace"),
        (nn.LeakyReLU, "leaky_relu", "negative_slope", "inplace"),
        (nn.ELU, "elu", "alpha", "inplace"),
        (nn.SiLU, "silu", "inplace"),
        (nn.GELU, "gelu", "approximate"),
        (nn.Hardswish, "hardswish", "inplace"),
        (nn.Mish, "mish", "inplace"),
    )
}

PRELU = ActivationCall("prelu")  # its slope is a tensor, which the site holds
PRELUS = {F.prelu, torch.prelu, Tensor.prelu}
CASTS = {"to", "type", "type_as"}

ADDS = {torch.add, Tensor.add, Tensor.add_, operator.add, operator.iadd}
ADDS_IN_PLACE = {Tensor.add_, operator.iadd}
DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}


def drops_nothing(p: float = 0.5, training: bool = True, inplace: bool = False) -> bool:
    return 0 <= p <= 1 and (p == 0 or not training)


CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_POOLS = [
    getattr(nn, f"{kind}Pool{dims}d")
    for kind in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg")
    for dims in (1, 2, 3)
]

# These modify nothing, and return a new tensor that they do not save.
PRODUCERS: set[Any] = {*CONVOLUTIONS, *TRANSPOSED, nn.Linear}

# These modify nothing, and return no view of their input.
READING_LAYERS = {
    layer: layer.forward for layer in (*PRODUCERS, *_POOLS, nn.Upsample, nn.ZeroPad2d)
}
_READERS = {
    F.conv1d,
    F.conv2d,
    F.conv3d,
    F.linear,
    F.avg_pool2d,
    F.max_pool2d,
    F.interpolate,
    F.pad,
}


def is_reader(function: Any, owner: nn.Module | None) -> bool:
    """A subclass does not count: it may override what `forward` calls."""
    return function in _READERS if owner is None else READING_LAYERS.get(type(owner)) is function


# These only compute with their arguments, unless given `out`.
_PURE: set[Any] = {torch.cat, range, abs, min, max, int, float, bool}
_PURE |= {torch._assert, torch.jit.is_scripting, torch.jit.is_tracing}  # type: ignore[attr-defined]
_PURE_METHODS = {
    *("size", "dim", "numel", "stride", "is_contiguous", "contiguous", "view", "view_as"),
    *("reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "expand", "expand_as"),
    *("narrow", "chunk", "split", "detach", "clone", "to", "type_as", "float", "mean", "sum"),
    *("abs", "sigmoid", "tanh", "mul"),
}

# These only look at what a container holds.
LISTERS: set[Any] = {len, enumerate, zip, reversed, list, tuple}
_LISTING_METHODS: set[Any] = {nn.Module.children, nn.Module.named_children}
_LISTING_METHODS |= {nn.ModuleDict.keys, nn.ModuleDict.values, nn.ModuleDict.items}
INSPECTORS: set[Any] = {isinstance, hasattr, getattr, type, super}

# These let an error out of their block.
MANAGERS = {torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode}
MANAGERS |= {torch.autocast, torch.cuda.amp.autocast, nullcontext}
MANAGERS |= {
    torch.profiler.record_function,
    torch.device,
    torch.cuda.device,
    torch.cuda.StreamContext,
}


def is_pure(function: Any) -> bool:
    return function in _PURE or (is_method(function) and function.__name__ in _PURE_METHODS)


def is_method(function: Any) -> bool:
    return type(getattr(function, "__self__", None)) is Tensor


def is_listing_method(bound: Any) -> bool:
    if type(getattr(bound, "__self__", None)) in (dict, OrderedDict):
        return bound.__name__ in ("keys", "values", "items")
    return getattr(bound, "__func__", None) in _LISTING_METHODS


def is_library(file: str) -> bool:
    """abnkit's own layers have nothing to fuse. The lab's models do."""
    return file.partition(".")[0] in ("torch", "abnkit") and not file.startswith("abnkit.lab.")


def counts_its_writes(target: Any) -> bool:
    """Whether every write that it makes to a tensor goes through PyTorch's own operations."""
    if isinstance(target, nn.Module):
        if isinstance(target, torch.jit.ScriptModule):
            return False
        if hasattr(target, "_abnkit"):
            return True  # its own evaluator will see
        target = target.forward
    owner = getattr(target, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return False
    if type(target) is MethodDescriptorType or isinstance(owner, Tensor | list | dict | set):
        return True
    file = str(getattr(target, "__module__", None))
    return is_library(file) or file in ("builtins", "_operator", "math")


# Under any TorchFunctionMode these leave their fast path, in which padding comes out as zeros.
FAST_PATHS = {
    kind.forward
    for kind in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
}

# Of torch's own Python code, only these files only pass a tensor on.
FOLLOWED_FILES = {
    f"torch.nn.modules.{name}" for name in ("container", "activation", "linear", "dropout")
}
