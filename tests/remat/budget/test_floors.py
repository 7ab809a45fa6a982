"""Random ops and cross-entropy do not set a floor under a budget."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from tests.remat.budget.models import assert_steps_agree, outcome, peak_bytes, twins
from tests.remat.budget.test_measured import MIB, ROWS, step
from tests.rewrite.same import assert_close

OWN = torch.Generator()
FACTORS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "the dropout of GPUs": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "randn_like": lambda x: x * torch.randn_like(x),
    "rand": lambda x: x * torch.rand(x.shape, dtype=x.dtype),
    "exponential": lambda x: x * torch.empty_like(x).exponential_(),
    "its own generator": lambda x: x * torch.empty_like(x).normal_(generator=OWN),
}


class Random(nn.ModuleList):
    def __init__(self, factor, depth=32):
        super().__init__(nn.Linear(64, 64) for _ in range(depth))
        self.factor = factor

    def forward(self, x):
        for layer in self:
            x = x + self.factor(layer(x).tanh())
        return x


@pytest.mark.parametrize("name", FACTORS)
def test_random_ops_draw_the_same_numbers_again(name):
    def run(model, x):
        OWN.manual_seed(5)
        step(model, x)
        return OWN.get_state(), torch.randn(3)

    stock, planned = twins(Random(FACTORS[name], 8))
    assert_steps_agree(stock, planned, run, shapes=[(33, 64)] * 2)
    replayed = " ".join(part.ops for part in abnkit.summary(planned).plan.modules)
    assert any(op in replayed for op in ("bernoulli", "dropout", "normal", "uniform", "exponent"))


@pytest.mark.parametrize("name", ["dropout", "the dropout of GPUs"])
def test_no_mask_is_kept(name):
    model, x = abnkit.convert(Random(FACTORS[name]), budget="min"), torch.randn(ROWS, 64)
    assert peak_bytes(model, x, step) < 7 * MIB  # the masks alone have 4 MiB as bytes


def test_another_thread_may_draw_from_the_same_generator():
    def draw():
        while not done.is_set():
            torch.rand(1000)

    model = nn.Sequential(*(nn.Dropout(0.1) for _ in range(30)))
    abnkit.convert(model, budget="min")
    done, thread = threading.Event(), threading.Thread(target=draw)
    thread.start()
    try:
        for _ in range(3):
            x = torch.ones(ROWS, 16, dtype=torch.float64, requires_grad=True)
            (out := model(x)).sum().backward()
            assert_close(x.grad, out)
    finally:
        done.set()
        thread.join()
    assert any("bernoulli" in part.ops for part in abnkit.summary(model).plan.modules)


class Classifier(nn.Module):
    def __init__(self, classes, shape, **options):
        super().__init__()
        self.head = nn.Conv2d(4, classes, 1) if len(shape) > 1 else nn.Linear(4, classes)
        self.target = torch.randint(classes, shape)
        self.target.view(-1)[::3] = options.get("ignore_index", -100)
        self.options = options

    def forward(self, x):
        return F.cross_entropy(logits := self.head(x), self.target, **self.options), logits


def train(model, x):
    loss = model(x)[0]
    loss.sin().sum().backward()
    return loss


def holding_the_logits(model, x):
    loss, logits = model(x)
    loss.backward()
    return logits


def retained(model, x):
    loss = model(x)[0]
    loss.backward(retain_graph=True)
    loss.backward()


def with_another_loss(model, x):
    loss, logits = model(x)
    loss = logits.logsumexp(1).square().mean() + loss
    del logits
    loss.backward()


def masking_the_logits(model, x):
    loss, logits = model(x)
    logits[:, 0] = -1e9
    loss.backward()


def scaling_their_data(model, x):
    loss, logits = model(x)
    logits.detach().numpy()[:] *= 2
    loss.backward()


def backward_in_inference_mode(model, x):
    loss = model(x)[0]
    with torch.inference_mode():
        loss.backward()


def penalised(model, x):
    (slope,) = torch.autograd.grad(model(x)[0], x, create_graph=True)
    slope.square().sum().backward()


def batched(model, x):
    return torch.autograd.grad(model(x)[0], x, torch.tensor([1.0, 2]), is_grads_batched=True)


def is_absorbed(model):
    graph = vars(model)["_abnkit_planner"].plans[0].graph
    return "class_losses" in {entry.op for entry in graph.entries}


TOKENS, PIXELS = (500, (301,), (301, 4)), (19, (2, 50, 71), (2, 4, 50, 71))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("classes", "positions", "shape"), [TOKENS, PIXELS])
def test_cross_entropy_is_exact(classes, positions, shape, is_weighted, smoothing, reduction):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    if is_weighted:
        options |= {"weight": torch.rand(classes, dtype=torch.float64), "ignore_index": 3}
    stock, planned = twins(Classifier(classes, positions, **options))
    assert_steps_agree(stock, planned, train, shapes=[shape])
    assert is_absorbed(planned)


@pytest.mark.parametrize(
    "run",
    [
        holding_the_logits,
        retained,
        with_another_loss,
        masking_the_logits,
        scaling_their_data,
        backward_in_inference_mode,
        penalised,
        batched,
    ],
)
def test_logits_that_are_still_needed_stay_whole(run):
    stock, planned = twins(Classifier(*TOKENS[:2]))
    assert_steps_agree(stock, planned, run, shapes=[TOKENS[2]] * 2)
    assert is_absorbed(planned)


def test_cross_entropy_of_no_label_and_of_a_wrong_one():
    models, x = twins(Classifier(*TOKENS[:2])), torch.randn(TOKENS[2], dtype=torch.float64)
    for model in models:
        model.target.fill_(-100)
    found = [outcome(model, x, lambda m, x: m(x)[0].backward())[1] for model in models]
    torch.testing.assert_close(*found, equal_nan=True)
    for model in models:
        assert model(x)[0].isnan()
        model.target[0] = 500
        with pytest.raises(IndexError, match="out of bounds"):
            model(x)


@pytest.mark.parametrize("how", ["autocast", "half"])
def test_cross_entropy_in_16_bits(how):
    models, x, found = twins(Classifier(64, (60_000,))), torch.randn(60_000, 4), []
    exact = models[0](x.double())[0]
    for model in models:
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            dtype = torch.float32 if how == "autocast" else torch.float16
            found.append(model.to(dtype)(x.to(dtype))[0])
    assert is_absorbed(models[1]) and found[1].dtype == found[0].dtype
    assert found[1].item() == pytest.approx(exact.item(), rel=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_step_needs_one_tensor_of_the_logits_size(layout):
    for model, x, size in [
        (Classifier(4096, (512,)), torch.randn(512, 4), 8 * MIB),
        (Classifier(128, (4, 64, 64)).to(memory_format=layout), torch.randn(4, 4, 64, 64), 8 * MIB),
    ]:
        stock = peak_bytes(model, x, train)
        peak = peak_bytes(abnkit.convert(model, budget="min"), x, train)
        # oneDNN copies a planar convolution's output, which has nothing to do with the loss.
        copies = x.dim() == 4 and layout == torch.contiguous_format
        assert peak < (1.3 + copies) * size < stock
