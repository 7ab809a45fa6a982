"""Casts a model to a policy's dtype, and what goes in and out of it."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abnkit._pickles import pickled_stably
from abnkit.nn import ABN
from abnkit.precision._private import BatchNormBase
from abnkit.precision.trees import map_tensors

HALVES = (torch.float16, torch.bfloat16)
# These take 16-bit input with float32 parameters. On CUDA the others do not.
_MIXING_NORMS = (BatchNormBase, ABN)
_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
BOUNDARY = "_abnkit_boundary"
REGION = "_abnkit_float32"  # see regions.py; `revert` knows this name too


def cast_model(model: nn.Module, dtype: torch.dtype, float32_norms: bool) -> None:
    """Casts the model in place. A 16-bit model still takes and returns float32."""
    kinds = (*_MIXING_NORMS, *_OTHER_NORMS) if float32_norms else ()
    norms: list[nn.Module] = [module for module in model.modules() if isinstance(module, kinds)]
    regions = {m: vars(m)[REGION] for m in model.modules() if REGION in vars(m)}
    inside = {module for kept in regions for module in kept.modules()}
    wide = [*dict.fromkeys([*norms, *inside])]
    _refuse_to_recast_buckets(model, dtype, wide)
    # Put back afterwards, so that they make no trip through 16 bits.
    parameters = [
        (p, p.data.float())
        for m in wide
        for p in m.parameters(recurse=False)
        if p.is_floating_point()
    ]
    buffers = [
        (norm, name, buffer.float())
        for norm in wide
        for name, buffer in norm.named_buffers(recurse=False)
        if buffer.is_floating_point()
    ]
    cast_weights(model, dtype)
    for parameter, values in parameters:
        parameter.grad = None
        parameter.data = values
    for norm, name, values in buffers:
        setattr(norm, name, values)

    for kept, region in regions.items():
        region.note_cast(kept, dtype, staying=norms)
    for module in model.modules():
        if BOUNDARY in vars(module):
            vars(module)[BOUNDARY].dtypes = None
    if dtype == torch.float32:
        return
    set_boundary(model, dtype, torch.float32)
    for norm in norms:
        if isinstance(norm, _OTHER_NORMS):
            set_boundary(norm, torch.float32, torch.float32 if norm is model else dtype)
    for module in inside:
        suspend_boundary(module, True)


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Casts the real weights only, since `model.to(dtype)` would drop imaginary parts."""
    {torch.float16: model.half, torch.bfloat16: model.bfloat16}.get(dtype, model.float)()


def _refuse_to_recast_buckets(model: nn.Module, dtype: torch.dtype, norms: list[nn.Module]) -> None:
    wide = {id(p) for norm in norms for p in norm.parameters(recurse=False)}
    wrapped = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
    for parameter in (p for module in wrapped for p in module.parameters()):
        wanted = torch.float32 if id(parameter) in wide else dtype
        if parameter.is_floating_point() and parameter.dtype != wanted:
            raise ValueError(
                "DistributedDataParallel has fixed the dtypes of this model's gradients. "
                "Call policy.prepare(model) first, and wrap the result."
            )


@pickled_stably
class _Boundary:
    """Hooks that cast a module's inputs and outputs. They survive copying and pickling."""

    dtypes: tuple[torch.dtype, torch.dtype] | None = None
    suspended = False  # inside a module that is kept in float32

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.dtypes is None or self.suspended:
            return None
        return cast_floats((args, kwargs), self.dtypes[0])

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.dtypes is None or self.suspended:
            return None
        return cast_floats(output, self.dtypes[1])


def set_boundary(module: nn.Module, inside: torch.dtype, outside: torch.dtype) -> None:
    if BOUNDARY not in vars(module):
        boundary = vars(module)[BOUNDARY] = _Boundary()
        module.register_forward_pre_hook(boundary.before, with_kwargs=True)
        module.register_forward_hook(boundary.after)
    vars(module)[BOUNDARY].dtypes = (inside, outside)


def suspend_boundary(module: nn.Module, suspended: bool) -> None:
    if BOUNDARY in vars(module):
        vars(module)[BOUNDARY].suspended = suspended


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    """Casts the float tensors in nested tuples, lists, dicts and dataclasses."""
    return map_tensors(tree, lambda x: x.to(dtype) if x.is_floating_point() else x)
