"""A model, a batch and a loss: what compare, memory, the policy study and the tracer take."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.lab.common.errors import InputError, first_line
from abnkit.lab.models import stereo
from abnkit.lab.models.building import MODELS, build_model, built_in_name, find_factory
from abnkit.lab.workload.losses import label_loss, random_target_loss
from abnkit.lab.workload.methods import DEFAULT_BUDGET, apply_method
from abnkit.memory import MemoryReport, profile_memory
from abnkit.memory.step import OPTIMIZERS, Precision, Step
from abnkit.precision import Policy

DTYPES = ("float32", "float16", "bfloat16")
STEREO = "stereo"
_STEREO_SHAPES = {"cpu": (2, 1, 32, 64), "cuda": (2, 1, 320, 640)}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Workload:
    """The task is to tell which photograph a crop came from. With `shape`, the input is noise.

    A `synthetic` workload has noise and random targets, of a shape that is guessed unless given.
    Its model may also be "stereo", which matches random dots. `inputs` and `loss` replace the
    batch and the loss of either kind.
    """

    model: str = "resnet50"
    activation: str | None = None
    weights: Path | None = None
    classes: int | None = None
    images: Path | None = None
    batch: int = 8
    size: int = 224
    shape: tuple[int, ...] | None = None  # of one sample
    channels_last: bool = False
    seed: int | None = 0  # None leaves the draws to the global generator
    device: str = "cpu"
    synthetic: bool = False
    input_scale: float = 1.0  # multiplies any batch but the user's
    inputs: str | None = None  # module:function that returns a tensor, a tuple or a dict
    loss: str | None = None  # module:function of the model's output

    @property
    def photographs(self) -> int:
        """How many the batch was cropped from."""
        return 0 if self.synthetic or self.inputs is not None else self._labelled[2]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        if self.synthetic or self.inputs is not None:
            return self.stock.shape
        return self._given_shape

    def describe(self) -> str:
        model = self.model + (f" with {self.activation}" if self.activation else "")
        count, *sample = self.batch_shape or (1,)
        samples = f"samples of {'x'.join(map(str, sample))}"
        if self.photographs:
            source = "1 photograph" if self.photographs == 1 else f"{self.photographs} photographs"
            samples = f"crops of {self.size} px from {source}"
        return f"{model}, {count} {samples}" + (", channels-last" * self.channels_last)

    def check_method(self, method: str) -> None:
        if method == "compile" and self.device == "meta":
            raise InputError("compile needs a real device, not meta: use cpu or cuda")

    def step(
        self, method: str, precision: Precision = None, budget: float = DEFAULT_BUDGET
    ) -> Step:
        """On a model of its own. Every method's starts from the same weights."""
        self.check_method(method)
        model = apply_method(copy.deepcopy(self.stock.model), method, budget=budget)
        return replace(self.stock, model=model, precision=precision, optimizer="sgd")

    @contextmanager
    def explaining_failures(self, shape: tuple[int, ...] = ()) -> Iterator[None]:
        """For a stock model's first run, where an error means that it does not suit the input."""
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
        """Built once and shared: `step` gives a copy to train."""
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
        step = step.map_inputs(lambda x: self._formatted(x.to(self.device)))
        if not self.synthetic:  # the tracer takes a model as it is, even frozen or lazy
            self._make_trainable(step)
        if self.channels_last:
            for parameter in model.parameters():
                parameter.data = self._formatted(parameter.data)
        return replace(step, loss=loss if self.loss is None else _find_function(self.loss))

    @property
    def _is_stereo(self) -> bool:
        return self.synthetic and self.model == STEREO

    @property
    def _given_shape(self) -> tuple[int, ...]:
        """Of the batch. Empty if it is to be guessed from the model."""
        if not self.synthetic:
            return (self.batch, *(self.shape or (3, self.size, self.size)))
        if self.shape is None:
            return _STEREO_SHAPES[torch.device(self.device).type] if self._is_stereo else ()
        return (self.batch, *self.shape)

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
        at_no_cost = self.device == "meta" and name in MODELS and self.weights is None
        with torch.device("meta" if at_no_cost else "cpu"):
            model = build_model(
                name,
                weights=self.weights,
                classes=self.classes,
                channels=3 if self.synthetic and len(shape) != 4 else shape[1],
                activation=self.activation,
            )
        return model.to(self.device)

    def _build_batch(self, model: nn.Module) -> Any:
        if self.inputs is not None:
            function = _find_function(self.inputs)
            try:
                return function()
            except Exception as error:
                raise InputError(f"calling {self.inputs} failed: {first_line(error)}") from error
        if not self.synthetic:
            return self._labelled[0]
        shape = self._given_shape or _guess_shape(model)
        x = stereo.random_dot_pairs(shape) if self._is_stereo else torch.randn(shape)
        return x * self.input_scale

    def _make_trainable(self, step: Step) -> None:
        model = step.model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"{self.model} has no parameters to train")
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with self.explaining_failures(step.shape), torch.no_grad():
                step.output()

    @cached_property
    def _labelled(self) -> tuple[Tensor, Tensor, int]:
        """The batch, its labels, and the number of photographs."""
        if self.images is not None and (self.shape or self.device == "meta"):
            raise InputError("images cannot be combined with a shape, or with the meta device")
        seed = torch.initial_seed() if self.seed is None else self.seed
        labels, used = torch.arange(self.batch), 0
        if self.device == "meta":
            x = torch.empty(self._given_shape, device="meta")
        elif self.shape:
            x = torch.randn(self._given_shape, generator=torch.Generator().manual_seed(seed))
        else:
            from abnkit.lab.data import photos  # the benchmarks run without Pillow

            paths = photos.sample_photos() if self.images is None else photos.photos_in(self.images)
            x, labels, used = photos.crop_batch(paths, self.batch, self.size, seed)
        x = self._formatted(x.mul_(self.input_scale).to(self.device))
        return x, labels.to(self.device), used

    def _formatted(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.dim() in _FORMATS:
            return tensor.contiguous(memory_format=_FORMATS[tensor.dim()])
        return tensor


def synthetic_workload(
    model: str, *, device: torch.device, shape: tuple[int, ...] = (), **fields: Any
) -> Workload:
    """With the whole batch's `shape`. The global generator draws the weights, then the batch."""
    if shape:
        fields |= {"batch": shape[0], "shape": shape[1:]}
    return Workload(model, device=str(device), synthetic=True, seed=None, **fields)


def synthetic_step(name: str, **fields: Any) -> Step:
    return synthetic_workload(name, **fields).stock


def precision_named(dtype: str) -> Precision:
    """16 bits mean autocast."""
    return None if dtype == "float32" else Policy("O1", getattr(torch, dtype))


def profile_step(step: Step) -> MemoryReport:
    return profile_memory(
        *(step.model, *step.inputs),
        kwargs=step.kwargs,
        loss=step.loss,
        precision=step.precision,
        optimizer=step.optimizer,
    )


def trainer(step: Step) -> Callable[[], None]:
    """A function that takes one step of SGD. It changes the model."""
    optimizer = OPTIMIZERS["sgd"]([p for p in step.model.parameters() if p.requires_grad], lr=1e-3)
    # From a low scale, because a step that overflows is skipped and would look quick.
    stepper = (step.policy or Policy("O0")).stepper(optimizer, loss_scale=64)

    def train() -> None:
        stepper.backward(step.map_inputs(Tensor.clone).forward())  # it may write over its input
        stepper.step()

    return train


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return named or "can't allocate memory" in str(error)  # the CPU's is a plain RuntimeError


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
