import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from abnkit import profile_memory
from abnkit.lab.common import measure
from abnkit.lab.common.errors import InputError
from abnkit.lab.compare.comparing import DEFAULT_METHODS
from abnkit.lab.compare.costs import measure_memory, measure_speed
from abnkit.lab.models import build_model
from abnkit.lab.workload.methods import apply_method


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_is_torchvisions_function(name, tmp_path):
    theirs = pytest.importorskip("torchvision").models.get_model(name)
    torch.save(theirs.state_dict(), tmp_path / "weights.pt")
    x = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(build_model(name, weights=tmp_path / "weights.pt")(x), theirs(x))


@pytest.mark.parametrize(
    ("name", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)]
)
def test_sizes(name, parameters):
    with torch.device("meta"):
        assert sum(p.numel() for p in build_model(name).parameters()) == parameters


def test_classes_channels_and_activation():
    model = build_model("resnet8", classes=7, channels=1, activation="elu")
    assert model(torch.randn(2, 1, 8, 8)).shape == (2, 7)
    assert {type(m) for m in model.modules()} & {nn.ReLU, nn.ELU} == {nn.ELU}
    assert build_model("tests.memory.models:Segmenter", classes=2).head.out_channels == 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}},
    ],
)
def test_weights_as_people_save_them(wrap, tmp_path):
    state = build_model("resnet8").state_dict()
    torch.save(wrap(state), tmp_path / "w.pth")
    torch.testing.assert_close(
        build_model("resnet8", weights=tmp_path / "w.pth").state_dict(), state
    )


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (nn.Linear(2, 2), "torch.save.model.state_dict"),
        (nn.Linear(2, 2).state_dict(), "does not fit the model: Missing key"),
        (torch.ones(2), "not a state dict"),
    ],
)
def test_bad_weights(stored, message, tmp_path):
    torch.save(stored, tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        build_model("resnet8", weights=tmp_path / "w.pth")


@pytest.mark.parametrize("method", DEFAULT_METHODS)
def test_a_method_keeps_the_keys_and_the_function_also_in_a_copy(method):
    stock, x = build_model("resnet8", activation="leaky_relu"), torch.randn(4, 3, 8, 8)
    model = copy.deepcopy(apply_method(copy.deepcopy(stock), method))
    assert list(model.state_dict()) == list(stock.state_dict())
    out = model(x)
    torch.testing.assert_close(out, stock(x))
    out.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["densenet121", "mobilenet_v2"])
def test_checkpoints_find_the_blocks_of_other_models(name):
    pytest.importorskip("torchvision")
    with torch.device("meta"):
        model, x = build_model(f"torchvision.models:{name}"), torch.empty(2, 3, 64, 64)
    stock = profile_memory(model, x).saved_bytes
    assert profile_memory(apply_method(model, "checkpoint"), x).saved_bytes < 0.3 * stock


def test_targets_on_resnet50():
    stock, exact, packed = (
        measure_memory(method=method, batch=32, device="meta")
        for method in ("stock", "recompute", "recompute8")
    )
    assert exact["held_bytes"] <= 0.57 * stock["held_bytes"]
    assert exact["peak_bytes"] <= 0.62 * stock["peak_bytes"]
    assert packed["held_bytes"] <= 0.20 * stock["held_bytes"]
    assert packed["peak_bytes"] <= 0.30 * stock["peak_bytes"]


@pytest.mark.parametrize("method", ["stock", "recompute"])
def test_the_largest_resolution_fills_the_memory(method):
    measure = partial(measure_memory, model="resnet18", method=method, batch=16, device="meta")
    side = measure(memory="4GiB")["largest_resolution"]
    assert measure(resolution=side)["total_peak_bytes"] == pytest.approx(2**32, rel=0.02)
    assert measure(shape="3x32x32")["largest_resolution"] is None


class Ticking(nn.Linear):
    """Moves a made-up clock by 2 in each forward, and by 5 in the backward to its input."""

    now = 0

    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        def tick(by):
            Ticking.now += by

        tick(2)
        x = x.clone()
        x.register_hook(lambda _: tick(5))
        return super().forward(x)


def test_the_speed_study_times_forward_and_backward_apart(monkeypatch):
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: Ticking.now))
    row = measure_speed(
        model=f"{__name__}:Ticking", method="checkpoint", shape=3, input_gradient=True, steps=2
    )
    # The checkpoint runs forward again in backward.
    assert (row["forward_seconds"], row["backward_seconds"], row["step_seconds"]) == (2, 7, 9)
    assert (row["forward_ratio"], row["backward_ratio"], row["time_ratio"]) == (1, 7 / 5, 9 / 7)
    with pytest.raises(InputError, match="at least 1"):
        measure_speed(batch=0)
