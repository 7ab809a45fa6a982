"""Estimates an op's time and workspace on a device.

A plan needs only the ratios of times. Measured ones would make plans differ between runs and ranks.
The workspaces serve until a step has been measured, and on the meta device.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abnkit._module_stack import running_modules, tracking_modules
from abnkit.ops.activations import ACTIVATIONS
from abnkit.remat.cross_entropy import SLICES
from abnkit.remat.graph import Estimate


class Speeds(NamedTuple):
    call: float  # the overhead of one op, in seconds
    bytes: float  # the bytes moved in a second
    flops: dict[int, float]  # the operations in a second, by an element's size in bytes


@cache
def speeds_of(device: torch.device, threads: int) -> Speeds:
    """Returns a device's rough speeds. The meta device stands for a data-centre GPU."""
    if device.type == "cpu":
        flops = 6e10 * threads
        return Speeds(2e-5, 5e9 * threads**0.6, {2: flops, 4: flops, 8: flops / 4})
    processors, generation = 132, 9
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        processors, generation = card.multi_processor_count, card.major
    newer = generation >= 9
    flops = processors * (3e12 if newer else 1.2e12)
    bandwidth = processors * (2e10 if newer else 1.1e10)
    return Speeds(1e-5, bandwidth, {2: flops, 4: flops / 3, 8: flops / 16})


# Tensors of the result's size that an op's backward makes, besides the gradients that it returns.
_BACKWARD_TEMPORARIES = {"div": 2, "pow": 2, "rsqrt": 2, "sqrt": 1, "erf": 2, "neg": 0}
_PASSING = {"add", "add_", "cat", "stack", "clone"}
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_addmm_activation": 1}
_RANDOM = {"bernoulli_", "normal_", "uniform_", "exponential_"}
_COPYING = {"native_layer_norm", "_softmax", "_safe_softmax", "_log_softmax"}


class OpPricer(ExitStack):
    """Estimates the costs of the ops that no earlier plan has seen. The engine calls it."""

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self._model = model
        self._names: dict[int, str] | None = None

    def track_modules(self) -> None:
        if self._names is None:
            modules = () if self._model is None else self._model.named_modules()
            self._names = {id(module): name for name, module in modules}
            self.enter_context(tracking_modules())

    def estimate(
        self,
        like: Estimate | None,
        name: str,
        args: Sequence[Any],
        inputs: list[Tensor],
        outputs: list[Tensor],
        weights: int,
        others: int,
        fused: tuple[int, int, int] | None,
    ) -> Estimate:
        """Estimates the time and memory of one result of an op.

        Args:
            like: the same result's estimate in an earlier pass, at another size.
            weights: the bytes of the inputs that need a gradient and are not on the tape.
            others: the bytes of the op's other results, which a replay makes too.
            fused: for a norm, its activation (-1 for a PReLU), and the indices of its input (-1 if
                that is not on the tape) and of its output.
        """
        found = estimate(name, args, inputs, sorted(outputs, key=lambda out: -out.nbytes))
        found = found._replace(
            others=others,
            backward_workspace=found.backward_workspace + weights,
            module=self._running_module() if like is None else like.module,
        )
        if fused is None:
            return found
        # Some stock activations save their input or their output. This assumes the cheaper one.
        activation = "prelu" if fused[0] < 0 else ACTIVATIONS[fused[0]].name
        saves_output = activation in ("relu", "leaky_relu", "elu")
        saves = (fused[1],) * (fused[1] >= 0) + (fused[2],) * saves_output
        saves_own_input = not saves_output and activation != "identity"
        return found._replace(stock_saves=saves, stock_extra=outputs[0].nbytes * saves_own_input)

    def _running_module(self) -> str:
        self.track_modules()
        running, names = running_modules(), self._names
        assert names is not None
        if self._model is None and running and id(root := running[-1]) not in names:
            names.update(
                {id(m): name for name, m in root.named_modules(prefix=type(root).__name__)}
            )
        return next((names[id(module)] for module in running if id(module) in names), "")


def estimate(
    name: str, args: Sequence[Any], inputs: list[Tensor], outputs: list[Tensor]
) -> Estimate:
    """Estimates one op. `outputs` are the tensors that it makes or writes, the largest first."""
    out = outputs[0]
    speeds = speeds_of(out.device, torch.get_num_threads())
    traffic = sum(tensor.nbytes for tensor in (*inputs, *outputs))
    # This op writes its gradient over the logits, where stock makes two more tensors.
    if name == "class_losses":
        logits = inputs[0].nbytes
        temporaries = 3 * logits // SLICES
        stock = 2 * logits - temporaries
        return Estimate(
            traffic / speeds.bytes, temporaries, temporaries, True, stock_workspace=stock
        )
    flops, forward, backward = 0, 0, _BACKWARD_TEMPORARIES.get(name, 0) * out.nbytes
    if name == "convolution":
        x, weight, padding, transposed, groups = args[0], args[1], args[4], args[6], args[8]
        flops = 2 * (x if transposed else out).numel() * (weight.numel() // max(len(weight), 1))
        if groups > 1 or x.size(1) < 8:  # these reach a small share of a device's speed
            flops, traffic = 2 * flops, 2 * traffic
        forward, backward = _convolution_workspaces(x, weight, out, transposed, any(padding))
    elif name in _MATRIX_PRODUCTS:
        flops = 2 * out.numel() * args[_MATRIX_PRODUCTS[name]].size(-1)
    elif name.startswith("_scaled_dot_product"):
        flops = 4 * args[0].numel() * args[1].size(-2)
        backward = out.nbytes
    elif name in _COPYING and not args[0].is_contiguous():
        forward = backward = args[0].nbytes
    elif name in ("mul", "mul_"):  # a broadcast factor's gradient is summed from a whole product
        backward = out.nbytes * any(t.requires_grad and t.shape != out.shape for t in inputs)
    elif "pool" in name:
        traffic *= 3
    elif name in _RANDOM and out.is_cpu:
        traffic *= 4
    seconds = max(traffic / speeds.bytes, flops / speeds.flops.get(out.element_size(), 1e12))
    return Estimate(speeds.call + seconds, forward, backward, name in _PASSING)


def _convolution_workspaces(
    x: Tensor, weight: Tensor, out: Tensor, transposed: bool, is_padded: bool
) -> tuple[int, int]:
    if x.is_cpu and x.dtype == torch.float64:  # it unfolds its input
        positions = (x if transposed else out).numel() // max(len(weight), 1)
        columns = positions * weight.numel() // max(len(weight), 1) * x.element_size()
        unfolds = weight.shape[2:].numel() > 1 or x.shape[2:] != out.shape[2:]
        return columns * unfolds, columns * unfolds
    if out.dim() > 2 and out.stride(1) == 1 and not out.is_contiguous():  # channels-last
        # Channels-last weights make it copy a planar input, in forward and again in backward.
        copies = weight.nbytes + x.nbytes * (x.stride(1) != 1 and x.size(1) > 1)
        is_padded_volume = x.dim() == 5 and is_padded and x.numel() > 0
        if x.is_cpu and is_padded_volume and torch.backends.cpu.get_cpu_capability() != "AVX512":
            # oneDNN then transposes one sample, and unfolds one slice of it.
            columns = weight.shape[1:].numel() * out.shape[3:].numel() * x.element_size()
            return copies, copies + x.nbytes // len(x) + columns
        return copies, copies
    if not x.is_cpu and x.element_size() > 2:
        return weight.nbytes, weight.nbytes
    # The libraries work in another layout, and copy to it and back.
    return max(x.nbytes + weight.nbytes, out.nbytes), x.nbytes + out.nbytes + weight.nbytes
