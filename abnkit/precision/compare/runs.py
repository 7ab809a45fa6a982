"""Runs one step in float32 or in a narrower format, always with the same random draws."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.precision.casting import HALVES, cast_floats, cast_weights
from abnkit.precision.compare.errors import is_ordinary
from abnkit.precision.compare.probes import Probes
from abnkit.precision.compare.rounding import Float32Draws, Format, RoundedProducts, without_tf32
from abnkit.precision.regions import keep_float32
from abnkit.precision.stand_ins import RandomState, StandIns, attributes_of, leaving_no_trace
from abnkit.precision.trees import items_of, map_tensors, tensors_of


@dataclass
class StepResults:
    outputs: list[Tensor]
    loss: Tensor
    statistics: dict[str, Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # They are unscaled.


class Runner:
    """Runs steps on a float32 model, each of which leaves the model as it was."""

    def __init__(
        self,
        model: nn.Module,
        batch: tuple[Any, Any],
        loss: Callable[[Any], Tensor] | None,
        autocast: bool,
    ) -> None:
        tensors = [*model.parameters(), *tensors_of(batch)]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self.model = model
        self._batch, self._loss, self.autocast = batch, loss or _default_loss, autocast
        self._random_state, self._draws = RandomState.now(self.device), True

    def run(
        self,
        dtype: Format,
        *,
        kept: Sequence[str] = (),
        loss_scale: float = 1.0,
        probes: Probes | None = None,
        goes_on: Callable[[StepResults], bool] = lambda _: True,
    ) -> StepResults:
        """Runs forward with the `kept` modules in float32, then backward if `goes_on` says so."""
        model, device = self.model, self.device
        half = dtype if isinstance(dtype, torch.dtype) and dtype in HALVES else None
        inner = half if half and not self.autocast else torch.float32
        args, kwargs = map_tensors(self._batch, lambda x: _own_copy(x, inner))
        stand_ins = StandIns()  # A step does not change the weights, so they are not copied.
        stand_ins |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
        modules = attributes_of(model)
        with leaving_no_trace(device, modules, stand_ins, self._random_state), ExitStack() as stack:
            keep_float32(model, kept)
            if inner in HALVES:
                cast_weights(model, inner)
            if half is None:
                stack.enter_context(without_tf32())
            if probes is not None:
                probes.loss_scale = loss_scale
                stack.enter_context(probes.watching(model))
            if half and self._draws:
                stack.enter_context(Float32Draws())
            elif half is None and dtype != torch.float32:
                stack.enter_context(RoundedProducts(dtype))
            with torch.autocast(device.type, half, enabled=bool(half) and self.autocast):
                output = model(*args, **kwargs)
                outputs = [x.detach().clone() for x in tensors_of(output) if x.is_floating_point()]
                loss = self._loss(cast_floats(output, torch.float32))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise ValueError(f"loss must return a tensor of one number, got {got}")
            statistics = {n: x for n, x in model.named_buffers() if x.is_floating_point()}
            results = StepResults(outputs, loss.detach(), statistics)
            if dtype == torch.float32:
                now = RandomState.now(device)
                self._draws = not all(map(torch.equal, *map(tensors_of, (now, self._random_state))))
            if loss.requires_grad and goes_on(results):
                (loss.float() * loss_scale).backward()
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    results.gradients[name] = parameter.grad.to_dense().float().div_(loss_scale)
        return results


def _own_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies an input, since the model may write over it."""
    cast = tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype)
    return cast.requires_grad_(tensor.requires_grad).clone()


def _default_loss(output: Any) -> Tensor:
    """Returns the model's own loss, or a random projection, as a norm's mean has no gradient."""
    own = items_of(output).get("loss")
    if isinstance(own, Tensor) and own.numel() == 1:
        return own
    generator, terms = torch.Generator().manual_seed(0), []
    for tensor in filter(Tensor.is_floating_point, tensors_of(output)):
        weights = torch.randn(tensor.shape, generator=generator).to(tensor.device)
        ordinary = torch.where(is_ordinary(tensor) | tensor.isnan(), tensor, 0)
        terms.append((ordinary * weights).sum() / math.sqrt(max(tensor.numel(), 1)))
    if not terms:
        raise ValueError("the model returned no float tensor: pass loss= to find one in its output")
    return sum(terms[1:], terms[0])
