"""A budget on a GPU: its allocator, streams, random generator and graphs."""

import copy
import warnings

import pytest
import torch
from torch import nn

import abnkit
from abnkit.lab.models import build_model
from tests.remat.budget import test_floors as floors
from tests.remat.budget.models import (
    MODELS,
    Gated,
    assert_steps_agree,
    loss_of,
    peak_bytes,
    replays,
    residual,
    stacked,
    train,
    twins,
)
from tests.remat.budget.test_measured import MIB, ROWS, SURPRISES, Stages, peaks_and_warnings, step
from tests.rewrite.same import assert_close

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    with torch.device("cuda"):
        stock, planned = twins(MODELS[name]())
        assert_steps_agree(stock, planned)
    assert replays(planned)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_budget_holds_under_autocast(layout):
    def step(model, x):
        with torch.autocast("cuda", torch.bfloat16):
            out = model(x)
        out.float().square().mean().backward()

    model = build_model("resnet50").to("cuda", memory_format=layout)
    x = torch.randn(64, 3, 224, 224, device="cuda").contiguous(memory_format=layout)
    step(model, x)
    stock = peak_bytes(model, x, step)
    abnkit.convert(model, budget=0.35)
    for _ in range(2):
        assert peak_bytes(model, x, step) < 1.1 * 0.35 * stock


class OnTwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.aside, self.last = residual(2), residual(2), residual(2)

    def forward(self, x):
        x, main, side = self.first(x), torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y = self.aside(x)
        main.wait_stream(side)
        y.record_stream(main)
        x.record_stream(side)
        return self.last(x + y)


def test_a_second_stream():
    with torch.device("cuda"):
        assert_steps_agree(*twins(OnTwoStreams()))


@pytest.mark.parametrize("budget", ["min", "auto"])
def test_a_captured_step_replays_with_new_data_and_new_random_values(budget):
    stock, planned = (m.cuda() for m in twins(nn.Sequential(residual(), Gated()), budget))
    x, graphs = torch.randn(4, 4, 8, 8, dtype=torch.float64, device="cuda"), []
    for model in (stock, planned):
        stream, state = torch.cuda.Stream(), copy.deepcopy(model.state_dict())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss_of(model(x)).backward()
        torch.cuda.synchronize()
        model.zero_grad()
        model.load_state_dict(state)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            loss_of(model(x)).backward()
    for seed in range(2):
        x.normal_()
        for graph in graphs:
            torch.manual_seed(seed)
            graph.replay()
        assert_close(
            *([[p.grad for p in m.parameters()], [*m.buffers()]] for m in (planned, stock))
        )


@pytest.mark.parametrize("name", SURPRISES)
def test_a_measured_size_holds(name):
    """A higher peak from before must not be taken for this step's."""
    model, x = Stages(SURPRISES[name]).cuda(), torch.randn(ROWS, 64, device="cuda")
    step(model, x)
    abnkit.convert(model, budget="10MiB")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            step(model, x)
    ((peak, said),) = peaks_and_warnings(model, [x])
    assert 8 * MIB < peak < 10.3 * MIB and not said


@pytest.mark.parametrize("budget", [None, "min"])
def test_dropout_beside_cudnns_own(budget):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gated, self.lstm = stacked(Gated)(), nn.LSTM(8, 8, 2, dropout=0.5)

        def forward(self, x):
            return self.lstm(self.gated(x).flatten(0, 1))[0]

    with torch.device("cuda"):
        assert_steps_agree(*twins(Recurrent(), budget), lambda m, x: [train(m, x), train(m, x)])


def test_cross_entropy():
    with torch.device("cuda"):
        stock, planned = twins(floors.Classifier(*floors.PIXELS[:2], label_smoothing=0.1))
        assert_steps_agree(stock, planned, floors.train, shapes=[floors.PIXELS[2]] * 2)
    assert floors.is_absorbed(planned)
