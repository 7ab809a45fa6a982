"""Casts a model to a policy's dtype, and what goes in and out of it."""

from collections.abc import Set
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abnkit._pickles import pickled_stably
from abnkit.nn import ABN
from abnkit.precision._private import BatchNormBase, tensor_tables
from abnkit.precision.trees import map_tensors

HALVES = (torch.float16, torch.bfloat16)
# Unlike BatchNorm, these norms refuse 16-bit input with float32 parameters on CUDA.
_STRICT_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
BOUNDARY = "_abnkit_boundary"
REGION = "_abnkit_float32"  # `keep_float32` sets this attribute, and `revert` reads it too.


def cast_model(model: nn.Module, dtype: torch.dtype, float32_norms: bool) -> None:
    """Casts the model in place. A 16-bit model still takes and returns float32."""
    kinds = (BatchNormBase, ABN, *_STRICT_NORMS) if float32_norms else ()
    norms: list[nn.Module] = [module for module in model.modules() if isinstance(module, kinds)]
    regions = {m: vars(m)[REGION] for m in model.modules() if REGION in vars(m)}
    inside = {module for kept in regions for module in kept.modules()}
    wide = {p for module in {*norms, *inside} for p in module.parameters(recurse=False)}
    floats = (p for p in model.parameters() if p.is_floating_point())
    changing = {p for p in floats if p.dtype != (torch.float32 if p in wide else dtype)}
    refuse_under_ddp(model, changing, "policy.prepare(model)")
    # These tensors get their values back after the cast, so that 16 bits do not round them.
    saved = [
        (table, name, tensor.data.float())
        for table in chain(*map(tensor_tables, {*norms, *inside}))
        for name, tensor in table.items()
        if tensor is not None and tensor.is_floating_point()
    ]
    cast_weights(model, dtype)
    for table, name, values in saved:
        table[name].grad, table[name].data = None, values

    for kept, region in regions.items():
        region.note_cast(kept, dtype, staying=norms)
    for module in model.modules():
        if BOUNDARY in vars(module):
            vars(module)[BOUNDARY].dtypes = None
    if dtype == torch.float32:
        return
    set_boundary(model, dtype, torch.float32)
    for norm in norms:
        if isinstance(norm, _STRICT_NORMS):
            set_boundary(norm, torch.float32, torch.float32 if norm is model else dtype)
    for module in inside:
        suspend_boundary(module, True)


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Casts all but complex weights, whose imaginary parts `model.to(dtype)` would drop."""
    {torch.float16: model.half, torch.bfloat16: model.bfloat16}.get(dtype, model.float)()


def refuse_under_ddp(model: nn.Module, changing: Set[Tensor], call: str) -> None:
    for module in model.modules():
        if isinstance(module, DistributedDataParallel) and changing & {*module.parameters()}:
            raise ValueError(
                "DistributedDataParallel has fixed the dtypes of this model's gradients. "
                f"Call {call} first, and wrap the result."
            )


@pickled_stably
class _Boundary:
    """Casts a module's inputs and outputs in hooks, which survive copying and pickling."""

    dtypes: tuple[torch.dtype, torch.dtype] | None = None
    suspended = False  # It is set inside a module that is kept in float32.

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


def recast(tree: Any, sources: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    """Casts tensors. One that appears twice is cast once, as attention checks `query is key`."""
    return map_tensors(tree, cache(lambda x: x.to(dtype) if x.dtype in sources else x))


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    """Casts the float tensors in nested tuples, lists, dicts and dataclasses."""
    return map_tensors(tree, lambda x: x.to(dtype) if x.is_floating_point() else x)
