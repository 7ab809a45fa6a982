"""Under any budget, a step gives what the stock model's does."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.remat import costs
from tests.remat.budget.models import (
    MODELS,
    Gated,
    Hourglass,
    assert_steps_agree,
    batch,
    loss_of,
    outcome,
    replays,
    residual,
    stacked,
    train,
    twins,
)
from tests.rewrite.same import STRATEGIES, Block, assert_close, conv

GUARDS_PARAMETERS = torch.__version__ >= "2.13"  # see kernels/engine/barrier.h
pytestmark = pytest.mark.filterwarnings("ignore:abnkit cannot meet")


def mixed():
    return nn.Sequential(Block(), Gated(), Hourglass(), Block(), conv())


@pytest.mark.parametrize("budget", ["min", 0.7])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, budget):
    stock, planned = twins(MODELS[name](), budget)
    assert_steps_agree(stock, planned)
    assert replays(planned)
    assert_steps_agree(stock.eval(), planned.eval(), shapes=[()])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_on_each_backend(strategy, backend):
    stock, planned = twins(mixed(), strategy=strategy)
    assert_steps_agree(stock, planned)
    parts = abnkit.summary(planned).plan.modules
    assert {"convolution", "rebuild"} <= {op for part in parts for op in part.ops.split(", ")}


def test_channels_last():
    stock, planned = twins(mixed().to(memory_format=torch.channels_last))
    last = {"memory_format": torch.channels_last}
    assert_steps_agree(stock, planned, lambda model, x: train(model, x.contiguous(**last)))


def test_shapes_that_change():
    shapes = [(4, 4, 8, 8), (2, 4, 6, 10), (8, 4, 12, 12), (4, 4, 8, 8), (1, 4, 4, 4)]
    assert_steps_agree(*twins(mixed(), 0.5), shapes=shapes)


class Wandering(nn.Module):
    """Runs other blocks in each step, some of them twice."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Gated(), Hourglass(), Block()])

    def forward(self, x):
        for index in torch.randint(4, (int(torch.randint(2, 5, ())),)).tolist():
            x = self.blocks[index](x)
            x = x.tanh() if x.sum() > 0 else x.sin()
        return x


def test_branches_that_change():
    assert_steps_agree(*twins(Wandering(), 0.5), shapes=[()] * 8)


def accumulating(model, x):
    return [train(model, part) for part in x.chunk(2)]


def two_forwards(model, x):
    outs = model(x), model(x[:2].flip(1))
    (loss_of(outs[0]) * loss_of(outs[1])).backward()
    return outs


def backwards_out_of_order(model, x):
    for loss in [loss_of(model(x)), loss_of(model(x * 2))]:
        loss.backward()


def fed_back(model, x):
    return train(model, model(x))


def retained(model, x):
    out = model(x)
    out.square().sum().backward(retain_graph=True)
    last = torch.autograd.grad(out.sum(), [*model.parameters()][-3], retain_graph=True)
    loss_of(out).backward()
    return last


def penalised(model, x):
    (slope,) = torch.autograd.grad(loss_of(model(x)), x, create_graph=True)
    slope.square().mean().sqrt().backward()


def with_no_backward(model, x):
    model(x)
    with torch.no_grad():
        model(x)
    with torch.inference_mode():
        model(x)
    return train(model, x)


def output_overwritten(model, x):
    loss_of(model(x).mul_(2)).backward()


def offloaded(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return train(model, x)


def backward_on_another_thread(model, x):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(loss_of(model(x)).backward).result()


def batched_gradients(model, x):
    out = model(x)
    return torch.autograd.grad(
        out, x, torch.randn_like(out.expand(2, *out.shape)), is_grads_batched=True
    )


def hooked(model, x):
    """A loss on a hidden tensor, with a backward of its own."""
    seen = []
    with model[1].register_forward_hook(lambda *given: seen.append(given[2])):
        out = model(x)
    seen[0].square().sum().backward(retain_graph=True)
    loss_of(out).backward()
    return seen


@pytest.mark.parametrize(
    "run",
    [
        *(accumulating, two_forwards, backwards_out_of_order, fed_back, retained, penalised),
        *(with_no_backward, output_overwritten, offloaded, backward_on_another_thread),
        *(batched_gradients, hooked),
    ],
)
def test_ways_to_train(run):
    assert_steps_agree(*twins(mixed()), run)


@pytest.mark.parametrize("cached", [True, False])
def test_autocast_gives_the_same_bits_as_with_nothing_replayed(cached, best_or_gpu):
    def run(model, x):
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=cached):
            out = model(x)
        loss_of(out.float()).backward()
        return out

    model, x = mixed(), batch().float()
    plain, planned = (abnkit.convert(copy.deepcopy(model), budget=b) for b in (None, "min"))
    for _ in range(2):
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            found = outcome(planned, x, run), outcome(plain, x, run)
        exact = {} if x.is_cuda else {"rtol": 0, "atol": 0}  # a GPU's upsampling adds atomically
        torch.testing.assert_close(*(f[0] if x.is_cuda else f for f in found), **exact)
    assert replays(planned)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inner_checkpoint(reentrant):
    inner = Checkpointed(Gated(), Hourglass())
    inner.reentrant = reentrant
    stock, planned = twins(nn.Sequential(Block(), Block(), inner, Block(), Block()))
    for x in (batch(), batch()):  # stock BatchNorm counts a checkpointed batch twice
        assert_close(outcome(planned, x)[:2], outcome(stock, x)[:2])
    assert replays(planned)


@pytest.mark.parametrize("reentrant", [False, True])
def test_enclosing_checkpoint(reentrant, recwarn):
    def run(model, x):
        loss_of(checkpoint(model, x, use_reentrant=reentrant)).backward()

    stock, planned = twins(mixed())
    for x in (batch(), batch()):
        assert_close(outcome(planned, x, run)[:2], outcome(stock, x, run)[:2])
    assert sum("budget is off" in str(w.message) for w in recwarn) == (not reentrant)


def test_a_budget_inside_a_budget():
    stock, planned = twins(mixed())
    abnkit.convert(planned[2], budget=0.5)
    assert_steps_agree(stock, planned)


def test_8_bits_err_no_more_than_with_no_budget(backend):
    model, x = residual(), batch(8, 4, 32, 32).float()
    packed, planned = (abnkit.convert(copy.deepcopy(model), bits=8, budget=b) for b in (None, 0.3))
    for _ in range(2):
        outs, gradients = zip(*(outcome(m, x)[:2] for m in (model, packed, planned)), strict=True)
        exact, rough, ours = (torch.cat([g.flatten() for g in found]) for found in gradients)
        assert torch.equal(outs[1], outs[2])
        assert (ours - exact).norm() <= 1.2 * (rough - exact).norm()
    assert replays(planned)


def test_double_backward_of_a_norm_that_inverts_is_refused():
    _, planned = twins(residual(), strategy="inplace")
    with pytest.raises(RuntimeError, match="no double backward"):
        outcome(planned, batch(), penalised)


class Doubling(torch.autograd.Function):
    """Stands for an extension, which writes through a pointer that no mode is shown."""

    @staticmethod
    def forward(ctx, x, out, is_counted):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            out.data.copy_(2 * x)
        if is_counted:
            ctx.mark_dirty(out)
        return out if is_counted else out.view_as(out)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None, None


class Extended(nn.Module):
    def __init__(self, buffer, is_counted):
        super().__init__()
        self.conv, self.buffer, self.is_counted = conv(), buffer, is_counted

    def forward(self, x):
        y = self.conv(x).tanh()
        return Doubling.apply(y, self.buffer(y.detach()), self.is_counted).sin()


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("buffer", [torch.empty_like, torch.zeros_like, torch.clone, torch.neg])
def test_buffers_that_an_extension_fills(buffer, is_counted):
    model = nn.Sequential(*(Extended(buffer, is_counted) for _ in range(4)))
    assert_steps_agree(*twins(model), shapes=[(), (), (2, 4, 6, 6)])


calls = []


@torch.library.custom_op("budget_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x + len(calls)


counted.register_autograd(lambda ctx, grad: grad)


class Counting(nn.Sequential):
    def forward(self, x):
        return counted(super().forward(x)).sin()


def test_an_unknown_op_is_never_replayed():
    def run(model, x):
        calls.clear()
        return train(model, x), len(calls)

    assert_steps_agree(*twins(nn.Sequential(*(Counting(conv(), nn.Tanh()) for _ in range(4)))), run)


class Drifting(nn.Module):
    """Writes to what its own earlier ops have read."""

    def __init__(self):
        super().__init__()
        self.conv = conv()
        self.register_buffer("shift", torch.randn(4, 1, 1))

    def forward(self, x):
        y = self.conv((x + self.shift).sin())
        self.shift.data.mul_(0.5)
        return y.cos()


def test_buffers_and_inputs_that_change_before_backward():
    def run(model, x):
        given = x * 1
        out = model(given)
        given.detach().numpy()[:] = 0
        model[0].shift.zero_()
        loss_of(out).backward()

    assert_steps_agree(*twins(nn.Sequential(*(Drifting() for _ in range(4)))), run)


@pytest.mark.parametrize("change", [torch.Tensor.neg_, lambda weight: weight.mul_(1.001)])
def test_a_large_weight_that_changes_before_backward(change):
    layers = (m for _ in range(6) for m in (nn.Linear(128, 128), nn.GELU()))
    models, x, losses = twins(nn.Sequential(*layers)), batch(1024, 128), []
    for model in models:
        losses.append(loss_of(model(x)))
        for layer in model[::2]:
            change(layer.weight.data if GUARDS_PARAMETERS else layer.weight.detach())
    if not GUARDS_PARAMETERS:
        with pytest.raises(RuntimeError, match=r"modified by an inplace operation"):
            losses[1].backward()
        return
    for loss in losses:
        loss.backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in models))
    assert replays(models[1])


class Forces(nn.Module):
    """Differentiates inside forward, as a model of energies does."""

    def __init__(self):
        super().__init__()
        self.energy, self.head = residual(2), residual(2)

    def forward(self, x):
        (forces,) = torch.autograd.grad(self.energy(x).sin().sum(), x, create_graph=True)
        return self.head(forces)


class Peeking(Block):
    """Reads a norm's statistics before and after it updates them."""

    def forward(self, x):
        mean = self.bn.running_mean.view(-1, 1, 1)
        return (super().forward((x + mean).cos()) + mean).sin()


@pytest.mark.parametrize("make", [Forces, stacked(Peeking)])
def test_unusual_forwards(make):
    assert_steps_agree(*twins(make()), shapes=[()] * 3)


class Spoiling(nn.Sequential):
    def forward(self, x):
        return super().forward(x).exp().mul_(2).sin()


def test_stocks_error_for_a_saved_tensor_that_was_overwritten_stays():
    for model in twins(Spoiling(conv(), nn.Tanh(), conv())):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            train(model, batch())


def test_a_failed_forward_leaves_nothing_behind():
    stock, planned = twins(mixed())
    with pytest.raises(RuntimeError, match="channels"):
        planned(batch(2, 5, 8, 8))
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()
    assert_steps_agree(stock, planned)
    assert replays(planned)


def test_function_transforms():
    stock, planned = (model.eval() for model in twins(nn.Sequential(Block(), Hourglass())))
    x = batch()
    assert_close(*(torch.func.grad(lambda x, m=m: loss_of(m(x)))(x) for m in (planned, stock)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_the_budget_and_the_exclusions(duplicate):
    stock, planned = twins(mixed(), exclude="0")
    assert_steps_agree(stock, planned)
    assert_steps_agree(stock, twin := duplicate(planned))
    assert abnkit.summary(twin).plan == abnkit.summary(planned).plan


def test_any_plan_is_exact(monkeypatch):
    """Results do not depend on the search: these come from random costs and limits."""
    dice, estimate = random.Random(0), costs.estimate
    monkeypatch.setattr(
        costs, "estimate", lambda *given: estimate(*given)._replace(seconds=dice.random() ** 4)
    )
    for _ in range(4):
        assert_steps_agree(*twins(mixed(), dice.uniform(0.3, 0.9)))


def test_a_model_whose_forward_saves_nothing():
    assert_steps_agree(*twins(nn.Sequential(nn.Flatten(), nn.Identity())))
    assert abnkit.convert(nn.ReLU(), budget=0.5)(torch.ones(2)).sum() == 2
