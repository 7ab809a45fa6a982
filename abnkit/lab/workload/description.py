"""A model, a batch and a loss: what `abnkit compare` and `abnkit memory` measure."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.data import photos
from abnkit.lab.models.building import MODELS, build_model
from abnkit.lab.workload.methods import DEFAULT_BUDGET, apply_method
from abnkit.memory import MemoryReport, profile_memory
from abnkit.memory.step import OPTIMIZERS, Precision, Step
from abnkit.memory.trees import tensors_in
from abnkit.precision import Policy

DTYPES = ("float32", "float16", "bfloat16")
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Workload:
    """The task is to tell which photograph a crop came from. With `shape`, the input is noise."""

    model: str = "resnet50"
    activation: str | None = None
    weights: Path | None = None
    classes: int | None = None
    images: Path | None = None
    batch: int = 8
    size: int = 224
    shape: tuple[int, ...] | None = None  # of one sample
    channels_last: bool = False
    seed: int = 0
    device: str = "cpu"

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self.shape or (3, self.size, self.size)

    @property
    def photographs(self) -> int:
        """How many the batch was cropped from."""
        return self._data[2]

    def describe(self) -> str:
        model = self.model + (f" with {self.activation}" if self.activation else "")
        samples = f"samples of {'x'.join(map(str, self.sample_shape))}"
        if self.photographs:
            source = "1 photograph" if self.photographs == 1 else f"{self.photographs} photographs"
            samples = f"crops of {self.size} px from {source}"
        return f"{model}, {self.batch} {samples}" + (", channels-last" * self.channels_last)

    def check_method(self, method: str) -> None:
        if method == "compile" and self.device == "meta":
            raise InputError("compile needs a real device, not meta: use cpu or cuda")

    def step(
        self, method: str, precision: Precision = None, budget: float = DEFAULT_BUDGET
    ) -> Step:
        """On a model of its own. Every method's starts from the same weights."""
        self.check_method(method)
        x, labels, _ = self._data
        model = apply_method(copy.deepcopy(self._stock), method, budget=budget)
        return Step(model, (x,), {}, partial(_loss, labels), precision, "sgd")

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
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
                f"{self.model} failed on an input of shape {(self.batch, *self.sample_shape)}: "
                f"{first_line(error)}.{hint}"
            ) from error

    @cached_property
    def _stock(self) -> nn.Module:
        # A user's factory may load or read weights, which the meta device does not have.
        at_no_cost = self.device == "meta" and self.model in MODELS and self.weights is None
        with torch.random.fork_rng(devices=[]), torch.device("meta" if at_no_cost else "cpu"):
            torch.default_generator.manual_seed(self.seed)
            model = build_model(
                self.model,
                weights=self.weights,
                classes=self.classes,
                channels=self.sample_shape[0],
                activation=self.activation,
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"{self.model} has no parameters to train")
        model.to(self.device)
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with self.explaining_failures(), torch.no_grad():
                model(self._data[0].clone())
        for parameter in model.parameters():
            parameter.data = self._formatted(parameter.data)
        return model

    @cached_property
    def _data(self) -> tuple[Tensor, Tensor, int]:
        if self.images is not None and (self.shape or self.device == "meta"):
            raise InputError("images cannot be combined with a shape, or with the meta device")
        shape, labels, used = (self.batch, *self.sample_shape), torch.arange(self.batch), 0
        if self.device == "meta":
            x = torch.empty(shape, device="meta")
        elif self.shape:
            x = torch.randn(shape, generator=torch.Generator().manual_seed(self.seed))
        else:
            paths = photos.sample_photos() if self.images is None else photos.photos_in(self.images)
            x, labels, used = photos.crop_batch(paths, self.batch, self.size, self.seed)
        return self._formatted(x.to(self.device)), labels.to(self.device), used

    def _formatted(self, tensor: Tensor) -> Tensor:
        if self.channels_last and tensor.dim() in _FORMATS:
            return tensor.contiguous(memory_format=_FORMATS[tensor.dim()])
        return tensor


def precision_named(dtype: str) -> Precision:
    """16 bits mean autocast."""
    return None if dtype == "float32" else Policy("O1", getattr(torch, dtype))


def profile_step(step: Step) -> MemoryReport:
    return profile_memory(
        step.model, *step.inputs, loss=step.loss, precision=step.precision, optimizer=step.optimizer
    )


def trainer(step: Step) -> Callable[[], None]:
    """A function that takes one step of SGD. It changes the model."""
    optimizer = OPTIMIZERS["sgd"]([p for p in step.model.parameters() if p.requires_grad])
    # From a low scale, because a step that overflows is skipped and would look quick.
    stepper = (step.policy or Policy("O0")).stepper(optimizer, loss_scale=64)

    def train() -> None:
        own_inputs = tuple(x.clone() for x in step.inputs)  # a model may write over its input
        stepper.backward(replace(step, inputs=own_inputs).forward())
        stepper.step()

    return train


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return named or "can't allocate memory" in str(error)  # the CPU's is a plain RuntimeError


def first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0].rstrip(".")[:300]
    return line if isinstance(error, InputError) else f"{type(error).__name__}: {line}"


def _loss(labels: Tensor, output: Any) -> Tensor:
    """Cross-entropy of each output that has classes along dimension 1; else the mean square."""
    terms = []
    for out in tensors_in(output):
        if not out.requires_grad:
            continue
        if out.dim() >= 2 and len(out) == len(labels) and out.size(1) > 1:
            targets = (labels % out.size(1)).view(-1, *[1] * (out.dim() - 2))
            terms.append(F.cross_entropy(out, targets.expand(-1, *out.shape[2:])))
        else:
            terms.append(
                (out.to(torch.promote_types(out.dtype, torch.float32)) - 1).square().mean()
            )
    if not terms:
        raise InputError("no output of the model requires a gradient, so it cannot be trained")
    return sum(terms[1:], terms[0])
