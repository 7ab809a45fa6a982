"""Builds a model by name: a built-in one, or the user's own from `package.module:factory`."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import load_object, one_of
from abnkit.lab.models.checkpoints import load_weights
from abnkit.lab.models.deeplab import DeepLab
from abnkit.lab.models.preactivation import densenet, single_block, wider_resnet
from abnkit.lab.models.resnets import BasicBlock, Bottleneck, ResNet
from abnkit.lab.models.unet import UNet

_small_resnet = partial(ResNet, BasicBlock, width=16, small_images=True, classes=10)

_resnext = partial(ResNet, partial(Bottleneck, groups=64))
_CLASSIFIERS: dict[str, Callable[..., nn.Module]] = {
    "resnet8": partial(_small_resnet, (1, 1, 1)),
    "resnet14": partial(_small_resnet, (2, 2, 2)),
    "resnet20": partial(_small_resnet, (3, 3, 3)),
    "resnet18": partial(ResNet, BasicBlock, (2, 2, 2, 2)),
    "resnet34": partial(ResNet, BasicBlock, (3, 4, 6, 3)),
    "resnet50": partial(ResNet, Bottleneck, (3, 4, 6, 3)),
    "resnet101": partial(ResNet, Bottleneck, (3, 4, 23, 3)),
    "resnet152": partial(ResNet, Bottleneck, (3, 8, 36, 3)),
    "resnext101": partial(_resnext, (3, 4, 23, 3)),
    "resnext152": partial(_resnext, (3, 8, 36, 3)),
    "wider_resnet38": partial(wider_resnet, (3, 3, 6, 3, 1, 1)),
    "densenet264": partial(densenet, (6, 12, 64, 48)),
}
MODELS: dict[str, Callable[..., nn.Module]] = {
    **_CLASSIFIERS,
    **{f"deeplab_{name}": partial(DeepLab, build) for name, build in _CLASSIFIERS.items()},
    "unet": UNet,
    "bn_act_conv": single_block,
}
MODEL_NAMES = f"{', '.join(_CLASSIFIERS)}, any of those after deeplab_, unet, bn_act_conv"

# These are in place where that saves memory, as they would be in a well-written model.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": partial(nn.LeakyReLU, inplace=True),
    "elu": partial(nn.ELU, inplace=True),
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
    "mish": nn.Mish,
}


def build_model(
    name: str,
    *,
    weights: Path | str | None = None,
    classes: int | None = None,
    channels: int = 3,
    activation: str | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Builds a model in training mode, initialised from torch's global generator.

    A factory gets `classes` and `channels` if it has a parameter for them under a usual name,
    and then `arguments`. `activation` replaces every `nn.ReLU`. `weights` is a checkpoint.
    """
    if activation is not None:
        one_of("activation", activation, ACTIVATIONS, exact=True)
    factory = find_factory(name)
    try:
        model = factory(**_shape_arguments(factory, classes, channels) | dict(arguments or {}))
    except Exception as error:
        raise InputError(f"calling {name} failed: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned {type(model).__name__}, not a torch.nn.Module")
    if activation is not None and not _replace_relus(model, ACTIVATIONS[activation]):
        raise InputError(f"{name} has no nn.ReLU module to replace with {activation}")
    if weights is not None:
        load_weights(model, Path(weights).expanduser())
    return model.train()


def built_in_name(name: str, names: Iterable[str] = MODELS) -> str:
    return one_of("model", name, names, exact=True, otherwise=", or give package.module:factory")


def find_factory(name: str) -> Callable[..., Any]:
    """Checks a model's name without building the model."""
    if ":" not in name:
        return MODELS[built_in_name(name)]
    factory = _load(name, f"the model {name} (package.module:factory)")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"{name} must be a function or class that returns a new model")
    return factory


def find_function(what: str, name: str) -> Callable[..., Any]:
    if ":" not in name:
        raise InputError(f"{what}: expected package.module:function, got {name!r}")
    if not callable(function := _load(name, f"the {what} {name} (package.module:function)")):
        raise InputError(f"{what}: {name} must be a function, not a {type(function).__name__}")
    return function


def _load(name: str, what: str) -> object:
    # `python -m abnkit` sees the modules of the working folder, so the `abnkit` script should too.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return load_object(name, what)


def _shape_arguments(
    factory: Callable[..., Any], classes: int | None, channels: int
) -> dict[str, int]:
    parameters = inspect.signature(factory).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    arguments = {}
    if classes is not None:
        names = [name for name in ("classes", "num_classes") if name in parameters]
        if names or takes_any:  # torchvision's and timm's factories pass num_classes on
            arguments[names[0] if names else "num_classes"] = classes
    for name in ("in_channels", "in_chans", "channels"):
        if name in parameters and (
            channels != 3 or parameters[name].default is inspect.Parameter.empty
        ):
            return arguments | {name: channels}
    return arguments


def _replace_relus(model: nn.Module, activation: Callable[[], nn.Module]) -> bool:
    relus = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if name and isinstance(module, nn.ReLU)
    ]
    for name, relu in relus:
        replacement = activation()
        if not relu.inplace and hasattr(replacement, "inplace"):
            replacement.inplace = False  # type: ignore[assignment]
        model.set_submodule(name, replacement)
    return bool(relus)
