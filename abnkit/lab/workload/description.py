"""A model, a batch and a loss: what compare, memory, the policy study and the tracer take."""

import copy
import inspect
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
from abnkit.lab.models.building import MODELS, build_model, built_in_name, find_function
from abnkit.lab.workload.arguments import batch_and_sample, model_keywords, shape_text
from abnkit.lab.workload.blocks import named_blocks
from abnkit.lab.workload.budgets import DEFAULT_BUDGET
from abnkit.lab.workload.losses import label_loss, random_target_loss
from abnkit.lab.workload.methods import apply_method, wrapped_by
from abnkit.memory import MemoryReport, profile_memory
from abnkit.memory.batches import batch_size
from abnkit.memory.step import OPTIMIZERS, Precision, Step
from abnkit.precision import Policy

DTYPES = ("float32", "float16", "bfloat16")
STEREO = "stereo"
DEFAULT_BATCH, DEFAULT_RESOLUTION = 8, 224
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
    batch: int | None = None  # None: 8, unless it is guessed or `inputs` has its own
    size: int | None = None  # the resolution. None: 224, likewise
    shape: tuple[int, ...] | None = None  # of one sample
    channels_last: bool = False
    seed: int | None = 0  # None leaves the draws to the global generator
    device: str = "cpu"
    synthetic: bool = False
    input_scale: float = 1.0  # multiplies any batch but the user's
    inputs: str | None = None  # module:function that returns a tensor, a list, a tuple or a dict
    loss: str | None = None  # module:function of the model's output
    model_args: tuple[str, ...] | Mapping[str, Any] = ()  # for the factory: "key=value", or a dict
    blocks: tuple[str, ...] = ()  # the modules that checkpoint and compile wrap

    def __post_init__(self) -> None:
        if self.inputs is not None and (self.shape is not None or self.images is not None):
            raise InputError("inputs cannot be combined with a shape or with images")
        if self.shape is not None and self.size not in (None, DEFAULT_RESOLUTION):
            raise InputError("a shape cannot be combined with a resolution")

    @property
    def samples(self) -> int:
        if not self.synthetic and self.inputs is None:
            return self.batch or DEFAULT_BATCH
        return batch_size(self.stock.model, (*self.stock.inputs, *self.stock.kwargs.values())) or 1

    @property
    def resolution(self) -> int:
        return self.size or DEFAULT_RESOLUTION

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

    def check_method(self, method: str) -> None:
        if method == "compile" and self.device == "meta":
            raise InputError("compile needs a real device, not meta: use cpu or cuda")

    def step(
        self, method: str, precision: Precision = None, budget: float | str = DEFAULT_BUDGET
    ) -> Step:
        """On a model of its own. Every method's starts from the same weights."""
        self.check_method(method)
        model = apply_method(
            copy.deepcopy(self.stock.model), method, budget=budget, blocks=self.blocks
        )
        return replace(self.stock, model=model, precision=precision, optimizer="sgd")

    def wrapped_by(self, method: str) -> str | None:
        return wrapped_by(method, self.stock.model, self.blocks)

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
        if self.inputs is not None:
            self._check_inputs(step)
        step = step.map_inputs(lambda x: self._formatted(x.to(self.device)))
        named_blocks(model, self.blocks)  # a misspelt one is no failure of a method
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
        """Of the batch. Empty if it is to be guessed from the model."""
        if not self.synthetic:
            return (self.batch or DEFAULT_BATCH, *(self.shape or (3, *[self.resolution] * 2)))
        if self._is_stereo:
            return self._adjusted(_STEREO_SHAPES[torch.device(self.device).type])
        return () if self.shape is None else self._adjusted((4,))

    def _adjusted(self, usual: tuple[int, ...]) -> tuple[int, ...]:
        """A batch's usual shape, with what was given."""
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
        at_no_cost = self.device == "meta" and name in MODELS and self.weights is None
        with torch.device("meta" if at_no_cost else "cpu"):
            model = build_model(
                name,
                weights=self.weights,
                classes=self.classes,
                channels=3 if self.synthetic and len(shape) != 4 else shape[1],
                arguments=model_keywords(self.model_args),
                activation=self.activation,
            )
        return model.to(self.device)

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
                step.output()

    @cached_property
    def _labelled(self) -> tuple[Tensor, Tensor, int]:
        """The batch, its labels, and the number of photographs."""
        if self.images is not None and (self.shape or self.device == "meta"):
            raise InputError("images cannot be combined with a shape, or with the meta device")
        seed = torch.initial_seed() if self.seed is None else self.seed
        labels, used = torch.arange(self.samples), 0
        if self.device == "meta":
            x = torch.empty(self._given_shape, device="meta")
        elif self.shape:
            x = torch.randn(self._given_shape, generator=torch.Generator().manual_seed(seed))
        else:
            from abnkit.lab.data import photos  # the benchmarks run without Pillow

            paths = photos.photos_in(self.images)
            x, labels, used = photos.crop_batch(paths, self.samples, self.resolution, seed)
        x = self._formatted(x.mul_(self.input_scale).to(self.device))
        return x, labels.to(self.device), used

    def _formatted(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.dim() in _FORMATS:
            return tensor.contiguous(memory_format=_FORMATS[tensor.dim()])
        return tensor


def synthetic_workload(
    model: str,
    *,
    device: torch.device,
    shape: tuple[int, ...] | str = (),
    batch: int | None = None,
    **fields: Any,
) -> Workload:
    """With a study's `shape`. The global generator draws the weights, then the batch."""
    fields["batch"], fields["shape"] = batch_and_sample(shape, batch, lone_is_sample=False)
    if fields.get("inputs") is not None:
        fields["batch"], fields["shape"] = batch, None
    return Workload(model, device=str(device), synthetic=True, seed=None, **fields)


def study_workload(
    model: str,
    *,
    batch: int | None,
    resolution: int,
    shape: tuple[int, ...] | str,
    inputs: str | None,
    device: str,
    **fields: Any,
) -> Workload:
    """From a study's arguments, whose default batch gives way to that of the shape or inputs."""
    if (batch is not None and batch < 1) or resolution < 1:
        raise InputError(f"batch and resolution must be at least 1, got {batch} and {resolution}")
    chosen = None if batch == DEFAULT_BATCH else batch
    chosen, sample = batch_and_sample(shape, chosen, lone_is_sample=True)
    batch = chosen or (batch if takes_batch(inputs) else None)
    fields |= {"shape": sample, "inputs": inputs, "device": str(device)}
    return Workload(model, batch=batch, size=resolution, **fields)


def synthetic_step(name: str, **fields: Any) -> Step:
    return synthetic_workload(name, **fields).stock


def takes_batch(inputs: str | None) -> bool:
    """Whether the number of samples can be chosen."""
    return (
        inputs is None or "batch" in inspect.signature(find_function("inputs", inputs)).parameters
    )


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
