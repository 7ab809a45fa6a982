"""PyTorch's own samples of its ops, each between two cheap ops under `budget="min"`."""

import os
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import abnkit

pytest.importorskip("expecttest")  # PyTorch's test library needs it
# That library would forbid every later test in this process to set the backends' flags.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db

SAMPLES = int(os.environ.get("ABNKIT_TEST_EXAMPLES", "4"))
OPS = [op for op in op_db if torch.float64 in op.supported_backward_dtypes("cpu")]


class Sandwich(nn.Module):
    def __init__(self, op, sample):
        super().__init__()
        self.op, self.sample = op, sample

    def forward(self, *leaves):
        given = iter(leaves)
        sample = self.sample.transform(lambda t: next(given) * 1 if is_leaf(t) else t)
        result = self.op(sample.input, *sample.args, **sample.kwargs)
        outs = [out for out in tree_leaves(result) if is_leaf(out) and out.layout == torch.strided]
        return sum((out * 2).sin().sum().real for out in outs)


def is_leaf(item):
    return isinstance(item, torch.Tensor) and item.requires_grad


def gradients(model, leaves):
    torch.manual_seed(0)
    loss = model(*leaves)
    return loss, torch.autograd.grad(loss, leaves, allow_unused=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_op(op):
    samples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
    for _, sample in zip(range(SAMPLES), samples, strict=False):
        leaves = []
        sample.transform(lambda t, found=leaves: found.append(t) if is_leaf(t) else t)
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = gradients(Sandwich(op, sample), leaves)
            except (RuntimeError, TypeError):
                continue  # stock has no gradient for this sample
            model = abnkit.convert(Sandwich(op, sample), budget="min")
            for _ in range(2):
                found = gradients(model, leaves)
                torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
