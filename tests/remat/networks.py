"""A stage of residual blocks, its float64 stock twin, and a count of live storages."""

import contextlib
import gc
import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from abnkit import ABN, recompute
from tests.oracle import activate, exact, randomise


class Stage(nn.Module):
    def __init__(self, blocks=3, channels=6, activation="relu", kind=ABN):
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, 1, bias=False) for _ in range(blocks + 1)
        )
        self.norms = nn.ModuleList(
            randomise(kind(channels, activation=activation)) for _ in range(blocks)
        )

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = norm(conv(x), residual=x)
        return self.convs[-1](x)


def stock_gradients(stage, x, grad):
    """Of the input, then of the parameters."""
    leaves = {tensor: exact(tensor).requires_grad_() for tensor in (x, *stage.parameters())}
    y = leaves[x]
    for conv, norm in zip(stage.convs, stage.norms, strict=False):
        running = exact(norm.running_mean), exact(norm.running_var)
        affine = leaves[norm.weight], leaves[norm.bias]
        normalised = F.batch_norm(
            F.conv2d(y, leaves[conv.weight]), *running, *affine, norm.training
        )
        y = activate(normalised + y, norm.activation)
    out = F.conv2d(y, leaves[stage.convs[-1].weight])
    return torch.autograd.grad(out, list(leaves.values()), exact(grad))


class Census(TorchDispatchMode):
    """Follows every storage of at least `size` bytes that an op returns, without keeping it."""

    def __init__(self, size):
        super().__init__()
        self.size, self.peak, self.ops, self._storages = size, 0, [], weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.append(op.name().partition("::")[2])
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().nbytes() >= self.size:
                self._storages.add(tensor.untyped_storage())
        self.peak = max(self.peak, self.alive)
        return result

    @property
    def alive(self):
        return len(self._storages)

    def __enter__(self):
        torch.compiler.reset()  # or the first op imports dynamo, which traps frames in a cycle
        gc.disable()  # a cycle counts as a leak
        return super().__enter__()

    def __exit__(self, *error):
        gc.enable()
        return super().__exit__(*error)


def rebuilt(run, bits=None):
    """Returns a copy of what `run` gives under `recompute`, and what backward gets in its place."""
    with recompute(bits):
        out = run()
        reader, copy = out.sin().grad_fn, out.detach().clone()
        del out
    return copy, reader._saved_self


@contextlib.contextmanager
def saved_dtypes():
    """Lists the dtypes of the tensors that are kept for backward, but for per-channel ones."""
    dtypes = []

    def note(tensor):
        dtypes.extend([tensor.dtype] * (tensor.dim() > 2 or tensor.dtype == torch.uint8))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield dtypes
