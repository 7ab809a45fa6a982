"""Builds the model, batch and loss that the commands and studies measure."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from abnkit.lab.common.errors import InputError, first_line, is_out_of_memory
from abnkit.lab.common.parameters import Count, Range
from abnkit.lab.models import stereo
from abnkit.lab.models.building import (
    ACTIVATIONS,
    MODEL_NAMES,
    MODELS,
    build_model,
    built_in_name,
    find_function,
)
from abnkit.lab.workload.arguments import (
    BlockNames,
    Inputs,
    Loss,
    ModelArgs,
    Weights,
    model_keywords,
    shape_text,
)
from abnkit.lab.workload.blocks import named_blocks
from abnkit.lab.workload.budgets import DEFAULT_BUDGET
from abnkit.lab.workload.losses import label_loss, random_target_loss
from abnkit.lab.workload.methods import apply_method, wrapped_by
from abnkit.memory.step import Precision, Step
from abnkit.memory.trees import batch_size

STEREO = "stereo"
DEFAULT_BATCH, DEFAULT_RESOLUTION = 8, 224
_STEREO_SHAPES = {"cpu": (2, 1, 32, 64), "cuda": (2, 1, 320, 640)}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Workload:
    """Describes a model, a batch and a loss. Each field is also a flag and a sweep file's key.

    By default the task is to tell which photograph a crop came from. With `shape`, the input is
    noise. A `synthetic` workload has noise and random targets, and guesses the shape if none is
    given. Its model may also be "stereo", which matches two views of random dots. `inputs` and
    `loss` replace the batch and the loss of either kind.
    """

    model: Annotated[str, f"{MODEL_NAMES}, or package.module:factory"] = "resnet50"
    activation: Annotated[str | None, f"replaces nn.ReLU: {', '.join(ACTIVATIONS)}"] = None
    weights: Weights = None
    classes: Annotated[Count | None, "the number of classes to build the model with"] = None
    images: Annotated[Path | None, "a folder of photographs, in place of three samples"] = None
    batch: Annotated[Count | None, "the number of samples"] = None
    size: Annotated[Count | None, "the side of an image, in pixels"] = None
    shape: tuple[int, ...] | None = None  # the shape of one sample
    channels_last: Annotated[bool, "use the channels-last memory format"] = False
    seed: Annotated[int | None, "seeds the weights and the input"] = 0  # None seeds nothing
    device: Annotated[str, "cpu, cuda[:N], or meta to count bytes only"] = "cpu"
    synthetic: bool = False
    input_scale: Annotated[float, Range(0), "multiplies the random input"] = 1.0
    inputs: Inputs = None
    loss: Loss = None
    model_args: ModelArgs = ()
    blocks: BlockNames = ()
    input_gradient: Annotated[bool, "compute the input's gradient, as inside a network"] = False

    def __post_init__(self) -> None:
        if self.inputs is not None and (self.shape is not None or self.images is not None):
            raise InputError("inputs cannot be combined with a shape or with images")
        if self.shape is not None and self.size not in (None, DEFAULT_RESOLUTION):
            raise InputError("a shape cannot be combined with a resolution")

    @property
    def samples(self) -> int:
        if not self.synthetic and self.inputs is None:
            return self.batch or DEFAULT_BATCH
        return self.stock.batch or 1

    @property
    def resolution(self) -> int:
        return self.size or DEFAULT_RESOLUTION

    @property
    def has_resolution(self) -> bool:
        """Whether `resolution` sets the size of the input."""
        return self.shape is None and _takes(self.inputs, "resolution")

    @property
    def photographs(self) -> int:
        """The number of photographs that the batch was cropped from."""
        return 0 if self.synthetic or self.inputs is not None else self._labelled[2]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        if self.synthetic or self.inputs is not None:
            return self.stock.shape
        return self._given_shape

    def describe(self) -> str:
        given = ", ".join(f"{k}={v!r}" for k, v in model_keywords(self.model_args).items())
        model = self.model + (f"({given})" if given else "")
        model += f" with {self.activation}" if self.activation else ""
        count, samples = self.samples, f"samples of {shape_text(self.batch_shape[1:]) or 1}"
        if self.inputs is not None and self.batch_shape[:1] != (count,):
            samples = f"samples from {self.inputs}"
        if self.photographs:
            source = "1 photograph" if self.photographs == 1 else f"{self.photographs} photographs"
            samples = f"crops of {self.resolution} px from {source}"
        return f"{model}, {count} {samples}" + (", channels-last" * self.channels_last)

    def settings(self) -> dict[str, Any]:
        """Returns the fields for a result file. The rarer ones are there only if they were set."""
        rare = "synthetic input_scale input_gradient inputs loss model_args blocks"
        unset = [name for name in rare.split() if getattr(self, name) == getattr(Workload, name)]
        settings = {name: value for name, value in asdict(self).items() if name not in unset}
        used = {"batch": self.samples, "size": self.resolution, "photographs": self.photographs}
        return settings | used

    def check_method(self, method: str) -> None:
        if method in ("compile", "inplace_abn") and self.device == "meta":
            raise InputError(f"{method} needs a real device, not meta: use cpu or cuda")

    def step(
        self, method: str, precision: Precision = None, budget: float | str = DEFAULT_BUDGET
    ) -> Step:
        """Applies a method to a copy of the model, so that all start from the same weights."""
        self.check_method(method)
        model = apply_method(
            copy.deepcopy(self.stock.model), method, budget=budget, blocks=self.blocks
        )
        return replace(self.stock, model=model, precision=precision, optimizer="sgd")

    def wrapped_by(self, method: str) -> str | None:
        return wrapped_by(method, self.stock.model, self.blocks)

    @contextmanager
    def explaining_failures(self, shape: tuple[int, ...] = ()) -> Iterator[None]:
        """Turns an error in a model's first run into a message that it does not suit the input."""
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            hint = ""
            if "more than 1 value per channel" in str(error):
                hint = " That is one value a channel: use a larger batch."
            elif self.device == "meta":
                hint = " If the model reads its tensors' values, use a real device, not meta."
            raise InputError(
                f"{self.model} failed on an input of shape {shape or self.batch_shape}: "
                f"{first_line(error, brief=True)}.{hint}"
            ) from error

    @cached_property
    def stock(self) -> Step:
        """The unchanged model's step, which is built once and shared. `step` gives a copy."""
        loss = self._default_loss()
        with torch.random.fork_rng(devices=[], enabled=self.seed is not None):
            if self.seed is not None:
                torch.default_generator.manual_seed(self.seed)
            model = self._build_model()
            batch = self._build_batch(model)
        if isinstance(batch, Mapping):
            step = Step(model, (), batch)
        else:
            step = Step(model, batch if isinstance(batch, tuple) else (batch,), {})
        if self.inputs is not None:
            self._check_inputs(step)
        # The profiler moves real inputs to the meta device itself, and can then read their masks.
        moves = self.device != "meta"
        step = step.map_inputs(lambda x: self._formatted(x.to(self.device) if moves else x))
        if self.input_gradient:
            step = step.map_inputs(lambda x: x.detach().requires_grad_(x.is_floating_point()))
        named_blocks(model, self.blocks)  # so that a misspelt name is not blamed on a method
        if not self.synthetic:  # the tracer takes a model as it is, even frozen or lazy
            self._make_trainable(step)
        if self.channels_last:
            for parameter in model.parameters():
                parameter.data = self._formatted(parameter.data)
        return replace(step, loss=loss if self.loss is None else find_function("loss", self.loss))

    @property
    def _is_stereo(self) -> bool:
        return self.synthetic and self.model == STEREO

    @property
    def _given_shape(self) -> tuple[int, ...]:
        """The batch's shape, which is empty if it is to be guessed from the model."""
        if not self.synthetic:
            return (self.batch or DEFAULT_BATCH, *(self.shape or (3, *[self.resolution] * 2)))
        if self._is_stereo:
            return self._adjusted(_STEREO_SHAPES[torch.device(self.device).type])
        return () if self.shape is None else self._adjusted((4,))

    def _adjusted(self, usual: tuple[int, ...]) -> tuple[int, ...]:
        """Returns a batch's usual shape, changed by the batch, resolution or shape given."""
        sample = (usual[1], *(self.size or side for side in usual[2:])) if usual[1:] else ()
        return (self.batch or usual[0], *(sample if self.shape is None else self.shape))

    def _default_loss(self) -> Callable[[Any], Tensor]:
        if self.synthetic or self.inputs is not None:
            return stereo.matching_loss if self._is_stereo else random_target_loss
        return partial(label_loss, self._labelled[1])

    def _build_model(self) -> nn.Module:
        name, shape = self.model, self._given_shape
        if self._is_stereo:
            if len(shape) != 4 or shape[0] % 2:
                raise InputError(
                    f"stereo takes an even batch, channels, height and width, got {shape}"
                )
            name = f"{stereo.__name__}:{stereo.StereoTower.__name__}"
        elif self.synthetic and ":" not in name:
            built_in_name(name, [STEREO, *MODELS])
        # A user's factory may load or read weights, which the meta device does not have.
        on_meta = self.device == "meta" and name in MODELS and self.weights is None
        with torch.device("meta" if on_meta else "cpu"):
            model = build_model(
                name,
                weights=self.weights,
                classes=self.classes,
                channels=3 if self.synthetic and len(shape) != 4 else shape[1],
                arguments=model_keywords(self.model_args),
                activation=self.activation,
            )
        return _moved(model, self.device)

    def _build_batch(self, model: nn.Module) -> Any:
        if self.inputs is not None:
            return self.draw_inputs()
        if not self.synthetic:
            return self._labelled[0]
        shape = self._given_shape or self._adjusted(_guess_shape(model))
        x = stereo.random_dot_pairs(shape) if self._is_stereo else torch.randn(shape)
        return x * self.input_scale

    def draw_inputs(self) -> Any:
        """Calls the user's function, with the batch and the resolution if it takes them."""
        assert self.inputs is not None
        function, given = find_function("inputs", self.inputs), {}
        parameters = inspect.signature(function).parameters
        for name, value, usual in (
            ("batch", self.batch, DEFAULT_BATCH),
            ("resolution", self.size, DEFAULT_RESOLUTION),
        ):
            if name in parameters and (
                value or parameters[name].default is inspect.Parameter.empty
            ):
                given[name] = value or usual
        if "resolution" not in parameters and self.resolution != DEFAULT_RESOLUTION:
            raise InputError(f"{self.inputs} has no parameter named resolution to give {self.size}")
        try:
            return function(**given)
        except Exception as error:
            raise InputError(f"calling {self.inputs} failed: {first_line(error)}") from error

    def _check_inputs(self, step: Step) -> None:
        arguments = (*step.inputs, *step.kwargs.values())
        if all(argument is None for argument in arguments):
            raise InputError(f"{self.inputs} returned no input")
        count = batch_size(step.model, arguments)
        if self.batch not in (None, count) and not takes_batch(self.inputs):
            raise InputError(
                f"batch is {self.batch}, but {self.inputs} returns {count} samples. Give it a "
                "parameter named batch"
            )

    def _make_trainable(self, step: Step) -> None:
        model = step.model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"{self.model} has no parameters to train")
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with self.explaining_failures(step.shape), torch.no_grad():
                step.map_inputs(lambda x: x.to(self.device)).output()

    @cached_property
    def _labelled(self) -> tuple[Tensor, Tensor, int]:
        """The batch, its labels, and the number of photographs that it was cropped from."""
        if self.images is not None and (self.shape or self.device == "meta"):
            raise InputError("images cannot be combined with a shape, or with the meta device")
        seed = torch.initial_seed() if self.seed is None else self.seed
        labels, used = torch.arange(self.samples), 0
        if self.device == "meta":
            x = torch.empty(self._given_shape, device="meta")
        elif self.shape:
            x = torch.randn(self._given_shape, generator=torch.Generator().manual_seed(seed))
        else:
            # This is imported late, so that the benchmarks run without Pillow.
            from abnkit.lab.data import photos

            paths = photos.photos_in(self.images)
            x, labels, used = photos.crop_batch(paths, self.samples, self.resolution, seed)
        x = self._formatted(x.mul_(self.input_scale).to(self.device))
        return x, labels.to(self.device), used

    def _formatted(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.dim() in _FORMATS:
            return tensor.contiguous(memory_format=_FORMATS[tensor.dim()])
        return tensor


def _moved(model: nn.Module, device: str) -> nn.Module:
    """Moves a model, and ties again the shared weights that a move to the meta device separates."""
    named = list(model.named_parameters(remove_duplicate=False))
    model.to(device)
    moved: dict[int, nn.Parameter] = {}
    for name, original in named:
        owner, _, attribute = name.rpartition(".")
        parameter = moved.setdefault(id(original), model.get_parameter(name))
        setattr(model.get_submodule(owner), attribute, parameter)
    return model


def takes_batch(inputs: str | None) -> bool:
    """Returns whether the number of samples can be chosen."""
    return _takes(inputs, "batch")


def _takes(inputs: str | None, name: str) -> bool:
    return inputs is None or name in inspect.signature(find_function("inputs", inputs)).parameters


def _guess_shape(model: nn.Module) -> tuple[int, ...]:
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return (4, module.in_channels or 3, *[32] * len(module.kernel_size))
        if isinstance(module, nn.Linear):
            return (32, module.in_features or 32)
    return (4, 3, 32, 32)
