"""Runs one step in float32 or in a narrower format, always with the same random draws."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.precision import _private as private
from abnkit.precision.casting import HALVES, cast_floats, cast_weights
from abnkit.precision.compare.probes import Probes, is_ordinary
from abnkit.precision.regions import in_float32_region, keep_float32
from abnkit.precision.stand_ins import RandomState, StandIns, leaving_no_trace, overridden
from abnkit.precision.trace.op_call import signature_of
from abnkit.precision.trees import items_of, map_tensors, tensors_of

Loss = Callable[[Any], Tensor]
Format = torch.dtype | str  # The only string is "tf32".

# These are the positions of the operands that each op multiplies. A bias is added in float32.
_OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), (1, 2)),
    "convolution_backward": (0, 1, 2),
    "mkldnn_rnn_layer": (0, 1, 2),
}
_CUDNN: Any = torch.backends.cudnn
_TF32_SWITCHES = (_CUDNN.conv, _CUDNN.rnn, torch.backends.cuda.matmul)


@dataclass
class StepResults:
    outputs: list[Tensor]
    loss: Tensor
    statistics: dict[str, Tensor]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # They are unscaled.


class Runner:
    """Runs steps on a float32 model, each of which leaves the model as it was."""

    def __init__(self, model: nn.Module, batch: Any, loss: Loss | None, autocast: bool) -> None:
        tensors = [*model.parameters(), *tensors_of(batch)]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self.model, self.autocast = model, autocast
        self._batch, self._loss = batch, loss or _default_loss
        self._draws = RandomState.now(self.device)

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
        with leaving_no_trace(device, model, stand_ins, self._draws), ExitStack() as stack:
            keep_float32(model, kept)
            if inner in HALVES:
                cast_weights(model, inner)
            if probes is not None:
                probes.watch(model, loss_scale)
            if half is None:  # TF32 would give a GPU's float32 products only float16's digits.
                stack.enter_context(overridden(_TF32_SWITCHES, "fp32_precision", "ieee"))
            if dtype != torch.float32:
                stack.enter_context(Float32Draws() if half else RoundedProducts(dtype))
            with torch.autocast(device.type, half, enabled=bool(half) and self.autocast):
                output = model(*args, **kwargs)
                outputs = [x.detach().clone() for x in tensors_of(output) if x.is_floating_point()]
                loss = self._loss(cast_floats(output, torch.float32))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise ValueError(f"loss must return a tensor of one number, got {got}")
            statistics = {n: x for n, x in model.named_buffers() if x.is_floating_point()}
            results = StepResults(outputs, loss.detach(), statistics)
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
    """Returns the model's own loss, or else a random weighted sum of its outputs.

    Their mean would not do: the mean of a norm's output does not depend on its input.
    """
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


def rounded(tensor: Tensor, format: Format) -> Tensor:
    """Returns float32 values that the format can hold."""
    if tensor.dtype != torch.float32 or not tensor.numel():
        return tensor
    if isinstance(format, str):  # TF32 drops the last 13 bits.
        bits = (tensor.view(torch.int32) + 0x1000) & ~0x1FFF
        return torch.where(tensor.isfinite(), bits.view(torch.float32), tensor)
    # Float8 training scales each tensor into the range. A power of 2 adds no error of its own.
    largest = tensor.nan_to_num(0, 0, 0).abs().amax()
    scale = (torch.finfo(format).max / largest).log2().floor().clamp(max=100).exp2()
    return torch.where(tensor.abs() < math.inf, (tensor * scale).to(format).float() / scale, tensor)


class RoundedProducts(private.DispatchMode):
    """Rounds the operands of matrix products and convolutions, except in `keep_float32` modules."""

    def __init__(self, format: Format) -> None:
        super().__init__()
        self._format = format
        self._kept_nodes: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = signature_of(op).name.removeprefix("aten.")
        places, node = _OPERANDS.get(name, ()), private.current_node()
        if name.startswith("_scaled_dot_product"):
            places = (0, 1, 2, 3) if name.endswith("backward") else (0, 1, 2)
        if places and in_float32_region():
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_of(args)):
                self._kept_nodes.add(private.next_node_number() - 1)
        elif places and (node is None or private.node_number(node) not in self._kept_nodes):
            args = [rounded(x, self._format) if i in places else x for i, x in enumerate(args)]
        return op(*args, **(kwargs or {}))


class Float32Draws(private.DispatchMode):
    """Draws random numbers in float32 and rounds them to 16 bits.

    Drawn in 16 bits, the same seed would give different numbers.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(op), kwargs or {}
        half = kwargs.get("dtype") or next((x.dtype for x in args if isinstance(x, Tensor)), None)
        is_fused = any(word in signature.name for word in ("attention", "rnn", "rrelu"))
        if not signature.is_random or is_fused or half not in HALVES or "out" in kwargs:
            return private.run_op(op, args, kwargs, signature.calls_others)
        options = kwargs | ({"dtype": torch.float32} if "dtype" in kwargs else {})
        result = op(*cast_floats(args, torch.float32), **options)
        if signature.written:
            return args[0].copy_(result)
        return cast_floats(result, half)
