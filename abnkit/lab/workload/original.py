"""Puts the layer of the paper's authors into a model, where their `inplace_abn` is installed."""

import importlib

import torch
from torch import fx, nn

from abnkit.lab.common.errors import InputError
from abnkit.nn import ABN


def original_layer() -> type[nn.Module]:
    """Returns the package's `InPlaceABN` class."""
    try:
        layer: type[nn.Module] = importlib.import_module("inplace_abn").InPlaceABN
    except ImportError as error:
        raise InputError(f"the inplace_abn package is not installed: {error}") from error
    if issubclass(layer, ABN):
        raise InputError("abnkit.compat.install() has replaced the inplace_abn package")
    return layer


def with_original_layers(model: nn.Module) -> nn.Module:
    """Returns the model with the package's layer for each BatchNorm that only a leaky ReLU reads.

    The package has no converter, so the pairs are found by `torch.fx`. Its layer scales by
    |weight| + eps, which changes the function of a model that has negative weights in its norms.
    """
    layer = original_layer()
    try:
        traced = fx.symbolic_trace(model)
    except Exception as error:
        raise InputError(f"inplace_abn needs a model that torch.fx can trace: {error}") from error

    def module_of(node: fx.Node) -> nn.Module | None:
        return traced.get_submodule(str(node.target)) if node.op == "call_module" else None

    replaced = False
    for node in list(traced.graph.nodes):
        norm, readers = module_of(node), list(node.users)
        activation = module_of(readers[0]) if len(readers) == 1 else None
        if not (isinstance(norm, nn.BatchNorm2d) and isinstance(activation, nn.LeakyReLU)):
            continue
        options = {"activation": "leaky_relu", "activation_param": activation.negative_slope}
        fused = layer(norm.num_features, norm.eps, norm.momentum, norm.affine, **options)
        for name, tensor in norm.state_dict(keep_vars=True).items():
            setattr(fused, name, tensor)
        traced.set_submodule(node.target, fused.train(norm.training))
        readers[0].replace_all_uses_with(node)
        traced.graph.erase_node(readers[0])
        if len(node.args[0].users) > 1:  # the layer overwrites its input, which a shortcut reads
            with traced.graph.inserting_before(node):
                node.args = (traced.graph.call_function(torch.clone, node.args),)
        replaced = True
    if not replaced:
        raise InputError(
            "inplace_abn found no nn.BatchNorm2d followed by nn.LeakyReLU. Set activation to "
            "leaky_relu"
        )
    traced.recompile()
    return traced
