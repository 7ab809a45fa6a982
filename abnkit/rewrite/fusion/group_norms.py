"""The GroupNorm or InstanceNorm of a converted model, and one call of it that has not run yet.

Such a norm has no statistics to guard, so it keeps its class.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.functional.group_autograd import GroupCall
from abnkit.functional.groups import run_group_layer
from abnkit.ops import Running
from abnkit.remat.guards import unguarded
from abnkit.rewrite._private import suggested_format
from abnkit.rewrite.fusion.classes import why_forward_stays
from abnkit.rewrite.fusion.norms import (
    IDENTITY,
    Fusion,
    Site,
    autocast_dtype,
    with_usual_strides,
)

_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
_LAZY = (nn.LazyInstanceNorm1d, nn.LazyInstanceNorm2d, nn.LazyInstanceNorm3d)
_HALVES = (torch.float16, torch.bfloat16)
_TRACKS = "it tracks running statistics"

SAMPLE_NORMS = (nn.GroupNorm, *_RANKS, *_LAZY)
SAMPLE_FORWARDS = (nn.GroupNorm.forward, nn.InstanceNorm2d.forward)


def is_sample_norm(module: nn.Module) -> bool:
    """Whether it is a GroupNorm or an InstanceNorm, which normalise each sample on its own."""
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name) in {kind.__name__ for kind in SAMPLE_NORMS}
    return isinstance(module, SAMPLE_NORMS)


def is_converted_sample_norm(module: object) -> bool:
    return isinstance(module, SAMPLE_NORMS) and "_record" in vars(module)


def why_sample_norm_stays(norm: nn.Module) -> str | None:
    if why := why_forward_stays(norm):
        return why
    if isinstance(norm, _LAZY):
        return "it is lazy: run the model once, then convert it"
    for stock in (kind for kind in _RANKS if isinstance(norm, kind)):
        if norm.track_running_stats:
            return _TRACKS
        for name in set(dir(stock)) - set(dir(nn.Module)) - {"reset_parameters"}:
            own = getattr(stock, name)  # its stock forward may go through any of these
            if inspect.isfunction(own) and getattr(type(norm), name) is not own:
                return f"its class overrides {name}"
    return None


class GroupSite(Site):
    """`activation(norm(x) + residual)`, in the dtype and layout that stock would give.

    Those are not always the input's. It keeps the input's only for a `reader` that cannot tell.
    """

    syncs = False

    def __init__(
        self,
        norm: Any,
        stock: Callable[[], Tensor],
        x: Tensor,
        groups: int | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        tracks: bool = False,
        layer: Any = None,
    ) -> None:
        """`groups` is None for an InstanceNorm, whose `layer` may take a single sample."""
        super().__init__(norm, x, weight, bias, Running(), True, None, eps)
        self._stock, self.groups, self.tracks, self._layer = stock, groups, tracks, layer  # type: ignore[method-assign]
        self.is_batched = True

    def why_stock(self) -> str | None:
        """For an ordinary input. Stock takes the rest, or says what is wrong with it."""
        x, shape, groups = self.x, self.x.shape, self.groups
        if self.tracks:
            return _TRACKS
        if x.device.type not in ("cpu", "cuda", "meta"):
            return "abnkit has no kernels for its device"
        odd = "its input or its settings are out of the ordinary"
        if self._layer is not None:
            rank = next(rank for kind, rank in _RANKS.items() if isinstance(self._layer, kind))
            self.is_batched = len(shape) != rank - 1
            shape = shape if self.is_batched else torch.Size([1, *shape])
            if len(shape) != rank or shape[1] != self._layer.num_features:
                return odd
        if (
            len(shape) < 2
            or 0 in shape
            or type(self.eps) is not float
            or not 0 < self.eps < math.inf
        ):
            return odd
        groups = shape[1] if groups is None else groups
        if (
            type(groups) is not int
            or groups < 1
            or shape[1] % groups
            or shape[1:].numel() == groups
        ):
            return odd
        parameters = [tensor for tensor in (self.weight, self.bias) if tensor is not None]
        for tensor in parameters:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.shape != shape[1:2]:
                return odd
            mixes = x.dtype in _HALVES and tensor.dtype == torch.float32
            if tensor.device != x.device or not (tensor.dtype == x.dtype or mixes):
                return odd
        return None

    def outcome(self, stopped_by: str, stays_unmodified: bool) -> Fusion:
        return Fusion(self.activation.name, self.residual is not None, False, stopped_by)

    def is_like_input(self) -> bool:
        with unguarded():
            x = self.x
            layout = suggested_format(x) if self._keeps_layout() else torch.contiguous_format
            return self._dtype() == x.dtype and x.is_contiguous(memory_format=layout)

    def takes_cast(self, dtype: object) -> bool:
        """As in `super().forward(x.float()).type(x.dtype)`, before the activation."""
        is_bare = self.activation is IDENTITY and self.residual is None
        if not (is_bare and type(dtype) is torch.dtype and dtype in FLOAT_DTYPES):
            return False
        with unguarded():
            if dtype != self._dtype():
                # Rounding after the activation is no worse than before it. Widening there would be.
                if self.cast is not None or dtype not in _HALVES or self.x.dtype == torch.float64:
                    return False
                self.cast = dtype
        return True

    def takes_slope(self, slope: Any) -> bool:
        return super().takes_slope(slope) and (self.is_batched or slope.numel() == 1)

    def _prelu_dtypes(self, slope: Tensor) -> bool:
        return autocast_dtype(self.x) is not None or slope.dtype == self._dtype()

    def _dtype(self) -> torch.dtype:
        """Of stock's result so far."""
        if self.slope is not None and (dtype := autocast_dtype(self.x)) is not None:
            return dtype
        widens = self.groups is not None and not self.x.is_cpu and autocast_dtype(self.x)
        return self.cast or (torch.float32 if widens else self.x.dtype)

    def _keeps_layout(self) -> bool:
        x = self.x
        if self.groups is None or x.dim() not in (4, 5):
            return False
        return x.is_cpu or (x.is_cuda and _stock_keeps_channels_last(x.device, x.dim()))

    def _run(self, inverts: bool, compiling: bool = False) -> Tensor:
        if not self.is_fusable:
            return self._stock()
        x, residual, reader = self.x, self.residual, self.reader
        dtype = (reader is not None and autocast_dtype(x)) or self._dtype()
        if not self.is_batched:
            x, residual = x.contiguous()[None], None if residual is None else residual[None]
        elif 1 in x.shape or not x.is_contiguous():
            wanted = suggested_format(x)
            # A convolution whose weight is channels-last gives channels-last for any input.
            is_free = reader is not None and suggested_format(reader.weight) == wanted
            wanted = wanted if is_free or self._keeps_layout() else torch.contiguous_format
            x = with_usual_strides(
                x.contiguous(memory_format=wanted), wanted == torch.contiguous_format
            )
        tensors = x, residual, self.weight, self.bias, self.slope
        out = run_group_layer(GroupCall(*tensors, self.groups or x.size(1), self._options(), dtype))
        return out if self.is_batched else out[0]


def layer_site(norm: Any, forward: Any, x: Tensor) -> GroupSite:
    """For a call of the stock class's `forward`."""
    stock, tensors = partial(forward, norm, x), (norm.weight, norm.bias)
    if forward is nn.GroupNorm.forward:
        return GroupSite(norm, stock, x, norm.num_groups, *tensors, norm.eps)
    tracks = norm.track_running_stats or norm.running_mean is not None
    return GroupSite(norm, stock, x, None, *tensors, norm.eps, tracks, norm)


def _group_norm_site(
    norm: Any,
    stock: Callable[[], Tensor],
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> GroupSite:
    return GroupSite(norm, stock, input, num_groups or 0, weight, bias, eps)


def _instance_norm_site(
    norm: Any,
    stock: Callable[[], Tensor],
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> GroupSite:
    tracks = running_mean is not None or running_var is not None or use_input_stats is not True
    return GroupSite(norm, stock, input, None, weight, bias, eps, tracks)


# For a call in the norm's own forward.
FUNCTIONAL_SITES: dict[object, Callable[..., GroupSite]] = {
    F.group_norm: _group_norm_site,
    F.instance_norm: _instance_norm_site,
}


@cache
def _stock_keeps_channels_last(device: torch.device, dims: int) -> bool:
    """On a GPU that depends on its version."""
    x = torch.zeros([2] * dims, device=device).movedim(-1, 1)
    return not F.group_norm(x, 1).is_contiguous()
