"""A built model, batch and loss: the training step that an instrument runs."""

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

from abnkit.memory._private import tree_map
from abnkit.memory.meta_autocast import MetaAutocast
from abnkit.memory.sharding import sharded_modules
from abnkit.memory.stand_ins import StepStandIns, standing_in
from abnkit.memory.trees import tensors_in
from abnkit.precision import Policy, Stepper
from abnkit.precision.stepper import vendor_kernels

Precision = torch.dtype | Policy | None
OptimizerChoice = Optimizer | Callable[..., Optimizer] | str | None

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def mean_of_outputs(output: Any) -> Tensor:
    """A loss that saves nothing, and gives each output a full-size gradient as a real one does."""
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
    copies: Sequence[Tensor] = ()  # of the parameters, in the rehearsal of a sharded model

    @property
    def device(self) -> torch.device:
        tensors = chain(self.model.parameters(), tensors_in((self.inputs, self.kwargs)))
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first input."""
        return next((tuple(x.shape) for x in tensors_in((self.inputs, self.kwargs))), ())

    @property
    def policy(self) -> Policy | None:
        """A 16-bit dtype means autocast."""
        if self.precision in (torch.float16, torch.bfloat16):
            assert isinstance(self.precision, torch.dtype)
            return Policy("O1", self.precision)
        return self.precision if isinstance(self.precision, Policy) else None

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> "Step":
        batch = (self.inputs, dict(self.kwargs))
        inputs, kwargs = tree_map(lambda x: change(x) if isinstance(x, Tensor) else x, batch)
        return replace(self, inputs=inputs, kwargs=kwargs)

    def output(self) -> Any:
        """On a copy of the batch, which the model may write over. It applies no precision."""
        own = self.map_inputs(Tensor.clone)
        return self.model(*own.inputs, **own.kwargs)

    @contextmanager
    def rehearsal(self) -> Iterator["Step"]:
        """This step, on copies of all its tensors and of the random generators."""
        gpus = [self.device] if self.device.type == "cuda" else []
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.random.fork_rng(gpus),
            standing_in(self.model) as stand_ins,
        ):
            inputs, kwargs = stand_ins.of_tree((self.inputs, dict(self.kwargs)))
            copies: list[Tensor] = []
            if sharded_modules(self.model):
                self._check_that_it_casts_nothing()
                # The shards themselves are in use, so the optimizer gets copies to change.
                stand_ins = StepStandIns()
                copies = stand_ins.of_tree(list(self.model.parameters())) if self.optimizer else []
            elif self.precision in (torch.float32, torch.float64):
                (self.model.float if self.precision == torch.float32 else self.model.double)()
                for tensor in filter(Tensor.is_floating_point, tensors_in((inputs, kwargs))):
                    tensor.data = tensor.data.to(self.precision)
            elif isinstance(self.precision, Policy):
                self.precision.prepare(self.model)
            optimizer = self._own_optimizer(stand_ins, copies or list(self.model.parameters()))
            yield Step(self.model, inputs, kwargs, self.loss, self.precision, optimizer, copies)

    def forward(self) -> Tensor:
        """The loss. The model's output lives on only if backward needs it."""
        native = self.policy is not None and not self._autocasts_on_meta
        with self.policy.context(self.device) if self.policy and native else self._meta_autocast():
            loss = self.loss(self.model(*self.inputs, **self.kwargs))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss must return one number that requires a gradient, got {got}")
        return loss

    def backward(self, loss: Tensor) -> None:
        # A checkpoint has to recompute under the meta autocast. Given a tensor rather than its
        # edge, `backward` would go through that mode, and so switch it off.
        with self._meta_autocast(), vendor_kernels(self.policy is None or self.policy.cudnn):
            torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])

    def hand_over_gradients(self) -> None:
        """After a rehearsal's backward: from the shards to the copies that the optimizer has."""
        for parameter, copy in zip(self.model.parameters(), self.copies, strict=False):
            copy.grad = parameter.grad

    def stepper(self) -> Stepper | None:
        """Of a rehearsal. It scales no loss, since a skipped step would make no state."""
        if not isinstance(self.optimizer, Optimizer):
            return None
        masters = self.policy is not None and self.policy.level == "O2"
        return Stepper(self.optimizer, loss_scale=None, master_weights=masters, cudnn=True)

    @property
    def _autocasts_on_meta(self) -> bool:
        return self.policy is not None and self.policy.level == "O1" and self.device.type == "meta"

    def _meta_autocast(self) -> Any:
        return (
            MetaAutocast(self.policy.dtype)
            if self.policy and self._autocasts_on_meta
            else nullcontext()
        )

    def _check_that_it_casts_nothing(self) -> None:
        if self.precision is not None and (self.policy is None or self.policy.level != "O1"):
            raise ValueError(
                f"a sharded model cannot be cast to {self.precision} for one step. Pass a 16-bit "
                "dtype for autocast, or give fully_shard an mp_policy"
            )

    def _own_optimizer(self, stand_ins: StepStandIns, parameters: list[Any]) -> Optimizer | None:
        if self.optimizer is None:
            return None
        if isinstance(self.optimizer, Optimizer):
            return stand_ins.of_optimizer(self.optimizer)
        make = OPTIMIZERS[self.optimizer] if isinstance(self.optimizer, str) else self.optimizer
        return make([p for p in parameters if p.requires_grad])
