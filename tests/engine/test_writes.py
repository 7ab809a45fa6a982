"""Backward gives stock's gradients after a write that autograd does not count."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import abnkit
from tests.remat.budget.models import assert_steps_agree, batch, loss_of, replays, twins
from tests.remat.budget.test_exact import GUARDS_PARAMETERS
from tests.remat.networks import Census
from tests.rewrite.same import assert_close, conv, held, images, network, pair, step
from tests.sync.ranks import Ranks


def clamp_by_dlpack(x):
    torch.from_dlpack(torch.to_dlpack(x.detach())).clamp_(-0.5, 0.5)


def clamp_on_another_thread(x):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: x.data.clamp_(-0.5, 0.5)).result()


def clamp_by_out(x):
    torch.clamp(x.data * 1, -0.5, 0.5, out=x.data)


@torch.library.custom_op("engine_tests::clamp_secretly", mutates_args=())
def clamp_secretly(x: torch.Tensor) -> None:
    x.data.clamp_(-0.5, 0.5)


WRITES = [clamp_by_dlpack, clamp_on_another_thread, clamp_by_out, clamp_secretly]


class Clamping(nn.Module):
    write = None

    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(), nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.conv(x)
        before = y.cos()
        z = self.norm(y * 2).tanh()
        for tensor in (y, z) if self.write else ():
            self.write(tensor)
        return before + y.sin() * z.sin()


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_begins_in_a_later_step(write, budget):
    models = twins(nn.Sequential(*(Clamping() for _ in range(3))), budget)
    assert_steps_agree(*models)
    for model in models:
        for part in model:
            part.write = write
    assert_steps_agree(*models)


def _all_reduce_in_forward():
    models = twins(nn.Sequential(*(Clamping() for _ in range(3))))
    for model in models:
        for part in model:
            part.write = lambda tensor: dist.all_reduce(tensor.detach())
    assert_steps_agree(*models)


@pytest.mark.slow
def test_a_collective_which_declares_no_write():
    with Ranks(2) as ranks:
        ranks.run(_all_reduce_in_forward)


@pytest.mark.parametrize("write", WRITES)
def test_under_a_bare_recompute(best, write):
    norm, reader, x = abnkit.ABN(4, activation="silu").double(), conv().double(), images()
    gradients = []
    for context in (contextlib.nullcontext, abnkit.recompute):
        with context():
            write(hidden := norm(x))
            loss = reader(hidden).square().sum()
            del hidden
        gradients.append(torch.autograd.grad(loss, [reader.weight, norm.weight]))
    assert_close(*gradients)


@pytest.mark.parametrize(
    "foreign", [torch.from_numpy, lambda array: torch.frombuffer(array, dtype=torch.float64)]
)
@pytest.mark.parametrize("budget", [None, "min"])
def test_memory_that_torch_does_not_own(foreign, budget):
    class Refilling(nn.ModuleList):
        def forward(self, x):
            offset = foreign(array := np.zeros(8))
            for number, layer in enumerate(self):
                array[:] = 0.3 * number
                x = (layer(x) + offset).tanh()
            return x

    layers = (nn.Sequential(conv(), nn.BatchNorm2d(4)) for _ in range(4))
    assert_steps_agree(*twins(Refilling(layers), budget))


def test_a_numpy_batch_that_is_refilled_before_backward():
    def run(model, x):
        array = x.detach().numpy().copy()
        out = model(x, torch.from_numpy(array))
        array[:] = 0
        return out

    forward = lambda self, x, skip: self.conv(self.relu(self.bn(x) + skip))  # noqa: E731
    x = images()
    assert_close(*(step(model, x, run) for model in pair(network(forward))))


def linears(depth=6):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(128, 128), nn.Tanh())))


def test_flat_parameters_that_are_stepped_during_backward():
    models, x = twins(linears()), batch(512, 128)
    for model in models:
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        for layer in model[::2]:
            layer.weight.register_post_accumulate_grad_hook(
                lambda weight: weight.data.sub_(0.01 * weight.grad) is None or None
            )
        loss_of(model(x)).backward()
    assert_close(*(model.state_dict() for model in models))
    assert replays(models[1])


@pytest.mark.skipif(not GUARDS_PARAMETERS, reason="there a changed weight is an error")
def test_allow_mutation_on_saved_tensors():
    models, x = twins(linears()), batch(512, 128)
    for model in models:
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            loss = loss_of(model(x))
            with torch.no_grad():
                model[2].weight.mul_(0.9)
            loss.backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in models))


def test_a_weight_that_is_freed_before_backward_is_an_error_that_names_it():
    model = twins(linears())[1].requires_grad_(False)
    model[-2].requires_grad_(True)
    loss = loss_of(model(batch(512, 128).requires_grad_()))
    for layer in model[:-2:2]:
        layer.weight.untyped_storage().resize_(0)
    try:
        torch.autograd.grad(loss, model[-2].weight)
    except RuntimeError as error:  # not pytest.raises: a failure would print the freed tensors
        message = str(error)
    assert "[128, 128]" in message and "exclude=" in message


def test_a_watched_tensor_may_be_resized_or_lazily_cloned():
    def forward(self, x):
        skip = self.conv2(x)
        out = self.conv(self.relu(self.bn(x) + skip))
        twin = skip.detach()._lazy_clone()
        scratch = x.detach() * 2
        scratch.untyped_storage().resize_(4 * scratch.nbytes)
        return out + twin.mul_(2) + scratch

    models = pair(network(forward))
    for x in (images(), images()):
        assert_close(*(step(model, x) for model in models))


def test_an_ordinary_step_copies_nothing():
    """A kernel may take a mutable pointer to what it only reads, as the CPU's LSTM does."""

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.lstm = nn.BatchNorm1d(16), nn.LSTM(16, 16)

        def forward(self, x):
            return self.lstm(self.norm(x * 2).relu().view(8, 8, 16))[0]

    stock, x = Recurrent(), torch.randn(64, 16)
    clones = []
    for model in (stock, abnkit.convert(Recurrent())):
        with Census(0) as census:
            model(x).sum().backward()
        clones.append(census.ops.count("clone"))
    assert clones[1] <= clones[0] and held(model, x) < held(stock, x)


@pytest.mark.skipif(not GUARDS_PARAMETERS, reason="there it is saved as it is")
@pytest.mark.parametrize("is_written", [False, True])
def test_an_output_that_outlives_recompute(best, is_written):
    norm, reader, x = abnkit.ABN(4, activation="silu").double(), conv().double(), images()
    gradients = []
    for context in (contextlib.nullcontext, abnkit.recompute):
        with context():
            loss = reader(hidden := norm(x)).square().sum()
        storage = torch.multiprocessing.reductions.StorageWeakRef(hidden.untyped_storage())
        if is_written:
            clamp_by_dlpack(hidden)
        del hidden
        assert storage.expired() == (context is abnkit.recompute and not is_written)
        gradients.append(torch.autograd.grad(loss, [reader.weight, norm.weight]))
    assert_close(*gradients)
