"""A model with a batch and a loss: what the policy study and the trace command run."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.models import stereo
from abnkit.lab.models.building import MODELS, build_model, check_choice, find_factory
from abnkit.memory.trees import tensors_in
from abnkit.precision._private import tree_map

STEREO = "stereo"
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adam": torch.optim.Adam,
}
_STEREO_SHAPES = {"cpu": (2, 1, 32, 64), "cuda": (2, 1, 320, 640)}


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    loss: Callable[[Any], Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first input."""
        return next((tuple(x.shape) for x in tensors_in((self.args, self.kwargs))), ())

    def output(self) -> Any:
        """On a copy of the batch, which the model may change in place."""
        args, kwargs = _each_tensor(Tensor.clone, (self.args, dict(self.kwargs)))
        return self.model(*args, **kwargs)

    def with_model(self, model: nn.Module) -> "Subject":
        return dataclasses.replace(self, model=model)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def build_subject(
    name: str,
    *,
    device: torch.device,
    shape: tuple[int, ...] = (),
    input_scale: float = 1.0,
    weights: Path | None = None,
    inputs: str | None = None,
    loss: str | None = None,
) -> Subject:
    """`inputs` and `loss` name the user's functions. The global generator draws all else."""
    if ":" not in name:
        check_choice("model", name, [STEREO, *MODELS], ", or give package.module:factory")
    if name == STEREO:
        shape = shape or _STEREO_SHAPES[device.type]
        if len(shape) != 4 or shape[0] % 2:
            raise InputError(f"stereo takes an even batch, channels, height and width, got {shape}")
    factory = f"{stereo.__name__}:{stereo.StereoTower.__name__}" if name == STEREO else name
    channels = shape[1] if len(shape) == 4 else 3
    model = build_model(factory, weights=weights, channels=channels).to(device)

    criterion = stereo.matching_loss if name == STEREO else _RandomTargets()
    if inputs is not None:
        batch = _call_users(inputs)
    elif name == STEREO:
        batch = stereo.random_dot_pairs(shape) * input_scale
    else:
        batch = torch.randn(shape or _guess_shape(model)) * input_scale
    batch = _each_tensor(lambda tensor: tensor.to(device), batch)
    args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else (batch,)
    kwargs = batch if isinstance(batch, Mapping) else {}
    return Subject(model, args, kwargs, criterion if loss is None else _find_function(loss))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


class _RandomTargets:
    """Cross-entropy for class scores, and squared error for any other output."""

    def __call__(self, output: Any) -> Tensor:
        generator = torch.Generator().manual_seed(0)  # the same targets at every step
        losses = []
        for tensor in filter(Tensor.is_floating_point, tensors_in(output)):
            tensor = tensor.float()
            if tensor.dim() == 0:
                losses.append(tensor)  # the model has computed its own loss
            elif tensor.dim() == 2 and tensor.size(1) > 1:
                labels = torch.randint(tensor.size(1), (len(tensor),), generator=generator)
                losses.append(F.cross_entropy(tensor, labels.to(tensor.device)))
            else:
                targets = torch.randn(tensor.size(-1), generator=generator)
                losses.append((tensor - targets.to(tensor.device)).square().mean())
        if not losses:
            raise InputError("the model returned no float tensor to compute a loss from")
        return torch.stack(losses).sum()


def _guess_shape(model: nn.Module) -> tuple[int, ...]:
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return (4, module.in_channels or 3, *[32] * len(module.kernel_size))
        if isinstance(module, nn.Linear):
            return (32, module.in_features or 32)
    return (4, 3, 32, 32)


def _find_function(name: str) -> Callable[..., Any]:
    if ":" not in name:
        raise InputError(f"expected package.module:function, got {name!r}")
    return find_factory(name)


def _call_users(name: str) -> Any:
    function = _find_function(name)
    try:
        return function()
    except Exception as error:
        raise InputError(f"calling {name} failed: {describe(error)}") from error


def _each_tensor(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    tree = dict(tree) if isinstance(tree, Mapping) else tree
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)
