import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit._module_stack import modules_that_raised, running_modules, tracking_modules
from tests.rewrite.same import fused


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(running_modules())
        return x.view(2, 2).sin()


@pytest.mark.parametrize("converted", [False, True])
def test_innermost_first_and_only_while_tracking(converted):
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(), probe := Probe()))
    model, call = abnkit.convert(model) if converted else model, nn.Module._call_impl
    with tracking_modules(), tracking_modules():
        model(torch.randn(2, 2))
    model(torch.randn(2, 2))
    assert [[*dict.fromkeys(seen)] for seen in probe.seen] == [[probe, model[0], model], []]
    assert nn.Module._call_impl is call and fused(model) == ({"0.0": "relu"} if converted else {})


def test_backward_inside_a_module_starts_afresh():
    class Differentiating(nn.Module):
        def forward(self, x):
            checkpoint(probe, x, use_reentrant=False).sum().backward()

    probe, outer = Probe(), Differentiating()
    with tracking_modules():
        outer(torch.ones(4, requires_grad=True))
    assert probe.seen == [[probe, outer], [probe]]


def test_where_an_error_was_raised():
    model = nn.Sequential(Probe())
    with tracking_modules():
        with pytest.raises(RuntimeError) as caught:
            model(torch.ones(3))
        assert modules_that_raised(caught.value, in_backward=False) == [model[0], model]
        assert not running_modules() and not modules_that_raised(ValueError(), in_backward=False)
