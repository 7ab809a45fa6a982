"""Compares a rank's share of a batch with float64 BatchNorm on the whole batch."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from abnkit import ABN
from tests.oracle import (
    TOLERANCES,
    Oracle,
    activate,
    assert_close,
    exact,
    in_layout,
    randomise,
    sample,
)
from tests.sync.ranks import device


def share(tensor, sizes, group=None):
    return tensor.split(list(sizes))[dist.get_rank(group)]


def on_all_ranks(tensor, group=None):
    tensor = tensor.detach().to(device(), torch.float64).contiguous()
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, tensor, group)
    return torch.stack(gathered).cpu()


def assert_same_on_all_ranks(*tensors, group=None):
    for tensor in tensors:
        bits = on_all_ranks(tensor, group).view(torch.int64)
        assert (bits == bits[0]).all()


def check_joined(layer, x, sizes, residual=None, *, layout="planar", call=None, group=None):
    """Runs this rank's `sizes[rank]` samples of `x`, forward and backward."""
    oracle = Oracle(layer, x, residual)
    grad = oracle.cotangent(x)
    truth = oracle.gradients(grad)

    def mine(tensor):
        return in_layout(share(tensor, sizes, group), layout).to(device())

    given = {"x": x, "residual": residual}
    inputs = {k: mine(v).requires_grad_() for k, v in given.items() if v is not None}
    layer.zero_grad()
    out = (call or layer)(inputs["x"].clone(), inputs.get("residual"))
    out.backward(mine(grad))

    def whole(tensor):
        """Gathers every rank's share, so that a tolerance means what it does for one process."""
        padded = torch.zeros(x.shape, dtype=torch.float64)
        share(padded, sizes, group).copy_(tensor.detach())
        return on_all_ranks(padded, group).sum(0)

    output_tolerance, gradient_tolerance = TOLERANCES[x.dtype]
    assert out.dtype == x.dtype and out.shape == inputs["x"].shape
    assert_close(whole(out), oracle.out, output_tolerance, "output")
    for name, tensor in inputs.items():
        assert_close(whole(tensor.grad), truth[name], gradient_tolerance, f"gradient of {name}")
    for name, tensor in layer.named_parameters():
        assert tensor.grad.dtype == tensor.dtype
        total = on_all_ranks(tensor.grad, group).sum(0)
        assert_close(total, truth[name], gradient_tolerance, f"gradient of {name}")
    if oracle.mean is not None:
        tolerance = min(1e-5, TOLERANCES[layer.running_var.dtype][0])
        assert_close(layer.running_mean, oracle.mean, tolerance, "running_mean")
        assert_close(layer.running_var, oracle.var, tolerance, "running_var")
        assert_same_on_all_ranks(layer.running_mean, layer.running_var, group=group)
    return out


def joined_batch(kind, sizes, tail, dtype=torch.float32, layout="planar", mean=1.0, **options):
    """Checks a layer in `dtype`, one of whose channels cannot be inverted."""
    layer = randomise(kind(tail[0], **options)).to(device(), dtype)
    if layer.affine:
        layer.weight.data[1] = 0
    x = sample((sum(sizes), *tail), dtype, mean=mean)
    # The ranks' means must differ, or local statistics would be nearly right.
    x += torch.linspace(-2, 2, len(x)).view(-1, *[1] * len(tail)).to(dtype)
    for residual in (None, sample(x.shape, dtype)):
        check_joined(layer, x, sizes, residual, layout=layout)
    if layer.track_running_stats:
        assert layer.num_batches_tracked == 2


@contextmanager
def collectives():
    """Lists the size and dtype of each all-reduce, and refuses every other collective."""
    calls, real = [], dist.all_reduce

    def record(tensor, *arguments, **options):
        calls.append((tensor.numel(), tensor.dtype))
        return real(tensor, *arguments, **options)

    others = ("all_gather", "all_gather_into_tensor", "broadcast", "barrier", "monitored_barrier")
    refused = dict.fromkeys(others, mock.Mock(side_effect=AssertionError))
    with mock.patch.multiple(dist, all_reduce=record, **refused):
        yield calls


def small_model(kind, **options):
    # ELU has no kink in its slope, at which rounding could pick the other side.
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1, bias=False),
        randomise(kind(6, activation="elu", **options)),
        nn.Conv2d(6, 4, 1, bias=False),
        randomise(kind(4, activation="identity", **options)),
    )


class StockTwin(nn.Module):
    """A float64 copy of a `small_model`, in torch's own layers."""

    def __init__(self, model):
        super().__init__()
        self.activations = [getattr(layer, "activation", "identity") for layer in model]
        self.layers = nn.Sequential(*map(self._twin, model)).double()
        self.layers.load_state_dict({k: exact(v) for k, v in model.state_dict().items()})

    @staticmethod
    def _twin(layer):
        if isinstance(layer, ABN):
            return nn.BatchNorm2d(layer.num_features)
        sizes = (layer.in_channels, layer.out_channels, layer.kernel_size)
        return nn.Conv2d(*sizes, padding=layer.padding, bias=False)

    def forward(self, x):
        x = exact(x)
        for layer, name in zip(self.layers, self.activations, strict=True):
            x = activate(layer(x), name)
        return x

    def check(self, model, dtype=torch.float32):
        """Compares the model's gradients and buffers with this one's."""
        output_tolerance, gradient_tolerance = TOLERANCES[dtype]
        for (name, ours), truth in zip(model.named_parameters(), self.parameters(), strict=True):
            assert_close(ours.grad, truth.grad, gradient_tolerance, f"gradient of {name}")
        for name, truth in self.layers.named_buffers():
            assert_close(model.get_buffer(name), truth, output_tolerance, name)
