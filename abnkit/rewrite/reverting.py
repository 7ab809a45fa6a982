"""Defines `revert`, which turns a model back into stock modules."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from abnkit._torch_private import buffers_of
from abnkit.functional.layer import scale_of
from abnkit.nn import ABN
from abnkit.nn.group_layers import SampleNormAct
from abnkit.nn.proxy import PROXY
from abnkit.nn.statistics import STATISTICS, has_own_forward
from abnkit.rewrite._private import children_of, is_observed
from abnkit.rewrite.bindings import uninstall
from abnkit.rewrite.budgeting import OWNERS_PLANNER, PLANNER
from abnkit.rewrite.converted_norms import NORM_STATE, is_batch_norm, is_layer
from abnkit.rewrite.converting import Module, check_model
from abnkit.rewrite.forwards import SETTINGS
from abnkit.rewrite.narrowing import statistics_fit
from abnkit.rewrite.reach import CONVOLUTIONS, opened_containers
from abnkit.rewrite.stock import GroupNormAddActivate, NormAddActivate, activation_module, set_class

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_NORM_AFTER = {**dict(zip(CONVOLUTIONS, _NORMS * 2, strict=True)), nn.Linear: nn.BatchNorm1d}
_LAYER_SETTINGS = ("activation", "activation_param", "scale", "inplace", "_warned")

Places = dict[nn.Module, list[tuple[nn.Module, str]]]  # each parent of a module, and its name there


def revert(model: Module) -> Module:
    """Undoes `convert` and `keep_float32`, and puts stock operations in place of abnkit's layers.

    It returns `model`, and keeps the function, the parameters and the state-dict keys. Only a
    norm that was a `SyncBatchNorm` before `convert` still synchronises. See docs/convert.md.
    """
    check_model("revert", model)
    layers = {name: m for name, m in model.named_modules() if is_layer(m)}
    for name, layer in layers.items():
        layer._options(True)  # refuses bad settings before anything has changed
        if not has_abnkits_forward(layer):
            raise TypeError(
                f"abnkit.revert cannot replace {name or 'the model'}: {type(layer).__name__} has "
                "its own forward. Replace it with torch.nn modules first"
            )
    for module in model.modules():
        if (region := vars(module).get("_abnkit_float32")) is not None:  # `keep_float32` sets this.
            region.release(module)
    _widen_what_does_not_fit(model)
    for module in model.modules():
        _unconvert(module)
    if layers:
        places, opened = _places(model), opened_containers(model)
        for layer in layers.values():
            _replace_layer(layer, places[layer], opened)
    return model


def has_abnkits_forward(layer: nn.Module) -> bool:
    is_replaced = "forward" in vars(layer) and SETTINGS not in vars(layer)
    return not is_replaced and type(layer).forward.__module__.startswith("abnkit.nn.")


def _places(model: nn.Module) -> Places:
    places: Places = defaultdict(list)
    for parent in model.modules():
        for name, child in children_of(parent).items():
            places[child].append((parent, name))
    return places


def _widen_what_does_not_fit(model: nn.Module) -> None:
    """Makes a norm's weights float32 where its statistics do not fit in 16 bits.

    Stock BatchNorm then takes 16-bit input with float32 statistics.
    """
    norms = {
        name: module
        for name, module in model.named_modules()
        if _guards_statistics(module) and not statistics_fit(module)
    }
    if norms:
        warnings.warn(
            f"The running statistics of {', '.join(repr(name or 'the model') for name in norms)} "
            "do not fit in the dtype of the weights, so the weights of those norms become float32. "
            "Do not cast them to 16 bits again.",
            stacklevel=3,
        )
    for norm in norms.values():
        norm.float()


def _guards_statistics(module: nn.Module) -> bool:
    is_converted = is_batch_norm(module) and SETTINGS in vars(module)
    return isinstance(module, ABN) or (is_converted and not has_own_forward(module))


def _unconvert(module: nn.Module) -> None:
    if is_batch_norm(module) and SETTINGS in vars(module):
        if _guards_statistics(module):
            _match_statistics_to_weight(module)
        for key in NORM_STATE:
            vars(module).pop(key, None)
    for name in (PLANNER, OWNERS_PLANNER):
        vars(module).pop(name, None)
    vars(module).pop(SETTINGS, None)
    uninstall(module)


def _match_statistics_to_weight(norm: Any) -> None:
    """Gives the statistics the weight's dtype, as stock BatchNorm requires."""
    for key in STATISTICS if norm.weight is not None else ():
        if (statistic := buffers_of(norm).get(key)) is not None:
            buffers_of(norm)[key] = statistic.to(norm.weight.dtype)


def _replace_layer(layer: Any, places: list[tuple[nn.Module, str]], opened: set[nn.Module]) -> None:
    options = layer._options(True)
    activation = activation_module(options).train(layer.training)
    if options.absolute and layer.weight is not None:
        with torch.no_grad():
            layer.weight.copy_(scale_of(layer.weight, options))
    for key in NORM_STATE + _LAYER_SETTINGS:
        vars(layer).pop(key, None)
    children_of(layer).pop(PROXY, None)
    if isinstance(layer, SampleNormAct):
        set_class(layer, GroupNormAddActivate)
        layer.act = activation
        return
    norm = _stock_norm_for(layer, places, opened)
    _match_statistics_to_weight(layer)
    set_class(layer, norm or NormAddActivate)
    if norm is None:
        layer.act = activation
    elif type(activation) is not nn.Identity:
        _insert_after(*places[0], activation)


def _stock_norm_for(
    layer: nn.Module, places: list[tuple[nn.Module, str]], opened: set[nn.Module]
) -> type | None:
    """Returns the `torch.nn` class that can replace a layer, if there is one.

    Only a Sequential is known to pass no residual, and has room for the activation.
    """
    if len(places) != 1 or is_observed(layer):
        return None
    parent, name = places[0]
    if type(parent) is not nn.Sequential or parent in opened:
        return None
    index = list(children_of(parent)).index(name)
    return _NORM_AFTER.get(type(parent[index - 1])) if index else None


def _insert_after(parent: nn.Module, name: str, activation: nn.Module) -> None:
    """Inserts a module under a new name, so that the other modules keep their keys."""
    children = children_of(parent)
    entries, new_name = list(children.items()), f"{name}_activation"
    while new_name in children:
        new_name += "_"
    entries.insert(list(children).index(name) + 1, (new_name, activation))
    children.clear()
    children.update(entries)
