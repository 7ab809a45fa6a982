import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import abnkit
from abnkit.precision import Policy
from tests.sync.ranks import Ranks


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


def network():
    return nn.Sequential(nn.Linear(4, 8), abnkit.InPlaceABNSync(8), nn.Linear(8, 1))


def train_with_one_bad_batch(policy):
    torch.manual_seed(dist.get_rank())  # DDP's broadcast has to reach the master weights
    model = policy.prepare(network())
    stepper = policy.stepper(torch.optim.Adam(model.parameters(), lr=0.01), loss_scale=64)
    wrapped, x, steps = DistributedDataParallel(model), torch.randn(16, 4), []
    for step in range(6):
        with policy.context("cpu"):
            loss = wrapped(x).float().square().mean()
        stepper.backward(loss * (1e9 if (step, dist.get_rank()) == (2, 1) else 1))
        steps.append(stepper.step())
    return steps, [*model.parameters(), *stepper.state_dict()["masters"]]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_ranks_skip_together_and_stay_equal(two, level):
    (steps, weights), (other_steps, others) = two.run(train_with_one_bad_batch, Policy(level))
    assert steps == other_steps == [True, True, False, True, True, True]
    assert all(map(torch.equal, weights, others))


def prepare_too_late():
    wrapped = DistributedDataParallel(network())
    Policy("O1").prepare(wrapped)
    with pytest.raises(ValueError, match="first, and wrap"):
        Policy("O2").prepare(wrapped)
    return {p.dtype for p in wrapped.parameters()}


def test_refuses_to_cast_a_wrapped_model(two):
    assert two.run(prepare_too_late, native=False) == [{torch.float32}] * 2


def trace_a_step(gain):
    model, x = Policy("O2").prepare(network()), torch.randn(2, 16, 4)[dist.get_rank()]
    wrapped, grads = DistributedDataParallel(model), []
    for trace in (contextlib.nullcontext(), abnkit.trace_precision(model)):
        model.zero_grad()
        with trace as report:
            wrapped(x * (gain if dist.get_rank() else 1)).square().mean().backward()
        grads.append(torch.cat([p.grad.float().flatten() for p in model.parameters()]))
    return report, torch.equal(*grads)


def test_tracing_under_ddp(two):
    for report, same in two.run(trace_a_step, 1):
        assert same and report.first is None and report.layers
    (healthy, _), (faulty, _) = two.run(trace_a_step, 1e6)
    assert (faulty.first.op, faulty.first.module) == ("aten._to_copy", "")
    assert healthy.first is None and "NaN came from outside the trace" in str(healthy)
