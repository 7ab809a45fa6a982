"""The ways to save activation memory, each applied to a model by name."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import one_of
from abnkit.memory._private import BudgetedInductor

METHODS = ("stock", "checkpoint", "inplace", "recompute", "recompute8", "compile")
DEFAULT_BUDGET = 0.5

_CONVERSIONS: dict[str, dict[str, Any]] = {
    "inplace": {"strategy": "inplace"},
    "recompute": {"strategy": "recompute"},
    "recompute8": {"strategy": "recompute", "bits": 8},
}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def apply_method(
    model: nn.Module, method: str, *, sync: bool = False, budget: float = DEFAULT_BUDGET
) -> nn.Module:
    """Changes and returns the model, which keeps its parameters and state-dict keys.

    With `sync`, the methods that are not abnkit's use `nn.SyncBatchNorm`, which needs GPUs.
    `budget` is the compiler's `activation_memory_budget`.
    """
    one_of("method", method, METHODS, exact=True)
    if method in _CONVERSIONS:
        converted: nn.Module = abnkit.convert(model, sync=sync, **_CONVERSIONS[method])
        return converted
    if sync:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if method == "checkpoint":
        _checkpoint_blocks(model)
    elif method == "compile":
        if not 0 <= budget <= 1:
            raise InputError(f"the memory budget must be from 0 to 1, not {budget}")
        model.compile(backend=BudgetedInductor(budget), dynamic=False)
    return model


def _checkpoint_blocks(model: nn.Module) -> None:
    blocks = set(_blocks(model))
    if not blocks:
        raise InputError(
            "the model has no blocks to checkpoint: modules of several layers, listed in an "
            "nn.Sequential, nn.ModuleList or nn.ModuleDict"
        )
    for block in blocks:
        # A wrapper module would change the keys. Unlike a closure, a partial can be deep-copied.
        block.forward = partial(_run_checkpointed, block.forward)


def _run_checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Lists are copied because a DenseNet appends to the one it passed before backward runs.
    args = tuple(list(arg) if type(arg) is list else arg for arg in args)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of containers that are neither leaf modules nor lists of blocks."""
    for child in filter(_has_layers, module.children()):
        only_a_list = isinstance(child, nn.ModuleList | nn.ModuleDict) or (
            isinstance(child, nn.Sequential) and any(map(_has_layers, child))
        )
        if isinstance(module, _CONTAINERS) and not only_a_list:
            yield child
        else:
            yield from _blocks(child)


def _has_layers(module: nn.Module) -> bool:
    return next(module.children(), None) is not None
