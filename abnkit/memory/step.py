"""Runs one training step of a model, a batch and a loss, for the tools that measure it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from abnkit.memory.meta_autocast import MetaAutocast
from abnkit.memory.meta_device import assume_ones, like_a_real_device
from abnkit.memory.sharding import sharded_modules, without_shard_gradients
from abnkit.memory.trees import batch_size, tensors_in
from abnkit.precision import Policy
from abnkit.precision.stand_ins import StandIns, attributes_of, standing_in
from abnkit.precision.stepper import vendor_kernels
from abnkit.precision.trees import map_tensors

Precision = torch.dtype | Policy | None
OptimizerChoice = Optimizer | Callable[..., Optimizer] | str | None

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def mean_of_outputs(output: Any) -> Tensor:
    """Computes a loss that saves nothing, yet gives each output a gradient of its full size."""
    means = [tensor.mean().real for tensor in tensors_in(output) if tensor.requires_grad]
    if not means:
        raise ValueError(
            "no output of the model requires a gradient, so there is no backward pass to measure. "
            "Unfreeze a parameter, or pass loss= if the tensors are inside an object of your own"
        )
    return sum(means[1:], means[0])


@dataclass(frozen=True)
class Step:
    model: nn.Module
    inputs: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    loss: Callable[[Any], Tensor] = mean_of_outputs
    precision: Precision = None
    optimizer: OptimizerChoice = None
    shard_copies: Sequence[Tensor] = ()  # what the optimizer changes in place of FSDP's shards

    @property
    def device(self) -> torch.device:
        tensors = chain(self.model.parameters(), tensors_in((self.inputs, self.kwargs)))
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first input."""
        return next((tuple(x.shape) for x in tensors_in((self.inputs, self.kwargs))), ())

    @property
    def batch(self) -> int | None:
        return batch_size(self.model, (*self.inputs, *self.kwargs.values()))

    @property
    def policy(self) -> Policy | None:
        """The precision as a policy. A 16-bit dtype means autocast."""
        if self.precision in (torch.float16, torch.bfloat16):
            assert isinstance(self.precision, torch.dtype)
            return Policy("O1", self.precision)
        return self.precision if isinstance(self.precision, Policy) else None

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> "Step":
        inputs, kwargs = map_tensors((self.inputs, dict(self.kwargs)), change)
        return replace(self, inputs=inputs, kwargs=kwargs)

    def output(self) -> Any:
        """Calls the model on a copy of the batch, which it may overwrite, with no autocast."""
        own = self.map_inputs(Tensor.clone)
        return self.model(*own.inputs, **own.kwargs)

    @contextmanager
    def on_copies(self) -> Iterator["Step"]:
        """Yields this step on copies of its tensors, so that running it changes nothing."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            _copied_tensors(self.model) as copies,
            like_a_real_device() if self.device.type == "meta" else nullcontext(),
        ):
            inputs, kwargs = self._own_inputs(copies)
            shard_copies: list[Tensor] = []
            if sharded_modules(self.model):
                self._check_that_it_casts_nothing()
                # The shards themselves are in use, so the optimizer gets copies to change.
                copies = StandIns()
                shard_copies = copies.of_tree([*self.model.parameters()]) if self.optimizer else []
            elif self.precision in (torch.float32, torch.float64):
                (self.model.float if self.precision == torch.float32 else self.model.double)()
                for tensor in filter(Tensor.is_floating_point, tensors_in((inputs, kwargs))):
                    tensor.data = tensor.data.to(self.precision)
            elif isinstance(self.precision, Policy):
                self.precision.prepare(self.model)
            optimizer = self._own_optimizer(copies, shard_copies or list(self.model.parameters()))
            yield Step(
                self.model, inputs, kwargs, self.loss, self.precision, optimizer, shard_copies
            )

    def forward(self) -> Tensor:
        """Returns the loss. The model's output stays alive only if backward needs it."""
        context = self.policy.context(self.device) if self.policy else nullcontext()
        with self._meta_autocast() or context:
            loss = self.loss(self.model(*self.inputs, **self.kwargs))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss must return one number that requires a gradient, got {got}")
        return loss

    def backward(self, loss: Tensor) -> None:
        # A checkpoint must recompute under MetaAutocast. PyTorch would switch that mode off during
        # `backward` if it were given the loss itself, so it is given the loss's graph edge.
        autocast = self._meta_autocast() or nullcontext()
        with autocast, vendor_kernels(self.policy is None or self.policy.cudnn):
            torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])

    def _meta_autocast(self) -> MetaAutocast | None:
        if self.policy is not None and self.policy.level == "O1" and self.device.type == "meta":
            return MetaAutocast(self.policy.dtype)
        return None

    def _own_inputs(self, copies: StandIns) -> Any:
        """Copies the inputs. Real inputs of a model on the meta device are moved there."""
        batch = self.inputs, dict(self.kwargs)
        if self.device.type == "meta" and all(tensor.is_cpu for tensor in tensors_in(batch)):
            return StandIns(lambda tensor: tensor.to("meta")).of_tree(batch)
        batch = copies.of_tree(batch)
        for tensor in tensors_in(batch):
            assume_ones(tensor)
        return batch

    def _check_that_it_casts_nothing(self) -> None:
        if self.precision is not None and (self.policy is None or self.policy.level != "O1"):
            raise ValueError(
                f"a sharded model cannot be cast to {self.precision} for one step. Pass a 16-bit "
                "dtype for autocast, or give fully_shard an mp_policy"
            )

    def _own_optimizer(self, copies: StandIns, parameters: list[Any]) -> Optimizer | None:
        if self.optimizer is None:
            return None
        if isinstance(self.optimizer, Optimizer):
            return _optimizer_like(self.optimizer, copies)
        make = OPTIMIZERS[self.optimizer] if isinstance(self.optimizer, str) else self.optimizer
        return make([p for p in parameters if p.requires_grad])


@contextmanager
def _copied_tensors(model: nn.Module) -> Iterator[StandIns]:
    """Swaps the model's tensors for copies, and puts every attribute back afterwards."""
    with without_shard_gradients(model) as shards:
        copies = StandIns()
        copies.update({id(shard): shard for shard in shards})
        # At its first step FSDP adds hooks for the state dict, which have to stay.
        with standing_in(attributes_of(model), copies, "state_dict" if shards else None):
            yield copies


def _optimizer_like(optimizer: Optimizer, copies: StandIns) -> Optimizer:
    """Returns an optimizer of the copied parameters, with the same settings and no state yet."""
    if not any(id(p) in copies for group in optimizer.param_groups for p in group["params"]):
        raise ValueError("profile_memory: the optimizer has the parameters of another model")
    memo: dict[int, Any] = {**copies, id(optimizer.state): defaultdict(dict)}
    new = copy.deepcopy(optimizer, memo)
    # deepcopy drops a subclass's own settings. It is right to drop a scheduler's patched `step`.
    for name in vars(optimizer).keys() - vars(new).keys():
        if not callable(value := getattr(optimizer, name)):
            setattr(new, name, copy.deepcopy(value, memo))
    return new
