import json
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import abnkit
from abnkit.cli import main
from abnkit.precision import Policy
from abnkit.precision.monitor.bundles import load_bundle, trace_bundle
from tests.precision.models import Apply
from tests.precision.monitor.runs import Network, batch, made, train

pytestmark = pytest.mark.filterwarnings("ignore:abnkit.monitor_precision")
CPU, NETWORK = torch.device("cpu"), "tests.precision.monitor.runs:Network"


def failed_run(folder):
    model, optimizer, _ = run = made()
    with abnkit.monitor_precision(model, optimizer, folder=folder) as report:
        train(*run, 3, {2: 500})
    return report


def trace(path, *flags, model=NETWORK):
    out = str(path.parent / "out")
    return main(
        ["overflow", "trace", "--model", model, "--bundle", str(path), "--out", out, *flags]
    )


def test_the_command_finds_the_same_fault(tmp_path, capsys):
    report = failed_run(tmp_path / "a b")
    (path,) = report.bundles
    assert torch.load(path, weights_only=True)["format_version"] == 1 and trace(path) == 0
    assert "step    2" in capsys.readouterr().out
    traced = json.loads((path.parent / "out/trace.json").read_text())["traces"]["bundle"]
    assert traced["findings"][0] == report.first.row() | {"step": None}
    assert failed_run(path.parent).bundles[0].name == "step-2-2.pt"


@pytest.mark.parametrize("how", ["O2", "kept", "converted", "autocast inside"])
def test_a_bundle_brings_the_precision_of_its_run(how, tmp_path):
    model = Network()
    if how == "autocast inside":  # as Accelerate does
        model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    else:
        Policy("O2").prepare(abnkit.convert(model) if how == "converted" else model)
    abnkit.keep_float32(model, ["first"] * (how == "kept"))
    model.drop.p = 0.1
    optimizer = torch.optim.SGD(model.parameters())
    with abnkit.monitor_precision(model, optimizer, folder=tmp_path) as report:
        model(batch(0, 500)[0])
    again = trace_bundle(load_bundle(report.bundles[0]), Network(), CPU).first
    assert (again.module, again.inputs) == ("square", report.first.inputs)


@dataclass
class Scene:
    pair: tuple


def test_inputs_with_fields_and_a_fault_in_backward(tmp_path):
    class Model(nn.Linear):
        def forward(self, scene):
            return super().forward(scene.pair.left * scene.pair.right).abs().sqrt()

    model, optimizer, _ = made(model=lambda: Model(2, 2, False))
    with abnkit.monitor_precision(model, optimizer, folder=tmp_path) as report:
        model(scene=Scene(namedtuple("Pair", "left right")(torch.ones(2), 0.0))).sum().backward()
        optimizer.step()
    again = trace_bundle(load_bundle(report.bundles[0]), Model(2, 2, False), CPU)
    assert again.first.node == "SqrtBackward0"


def test_an_input_that_a_bundle_cannot_hold(tmp_path):
    model = nn.ModuleDict({"a": Apply(lambda x, _: x * x), "b": nn.Linear(1, 1)})
    optimizer = torch.optim.SGD(model.parameters())
    with abnkit.monitor_precision(model, optimizer, folder=tmp_path) as report:
        model["a"](torch.tensor(300.0).half(), range(3))
    assert report.first.module == "a" and "given a range" in report.remarks[0]
    assert [path.name for path in tmp_path.iterdir()] == ["precision.jsonl"]


def test_a_full_disk_leaves_no_part_of_a_bundle(tmp_path, monkeypatch):
    def save(_, path):
        path.write_bytes(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    report = failed_run(tmp_path)
    assert report.first.step == 2 and "No space" in report.remarks[0]
    assert [path.name for path in tmp_path.iterdir()] == ["precision.jsonl"]


def test_a_bundle_from_before_inference_was_watched(tmp_path):
    bundle = load_bundle(failed_run(tmp_path).bundles[0])
    del bundle["trains"]
    assert trace_bundle(bundle, Network(), CPU).first.module == "square"


def test_a_log_that_was_cut_off_in_a_line(tmp_path):
    (tmp_path / "precision.jsonl").write_text('{"event": "sam')
    failed_run(tmp_path)
    assert (
        json.loads((tmp_path / "precision.jsonl").read_text().splitlines()[1])["event"] == "start"
    )


def test_bad_bundles(tmp_path, capsys):
    (path,) = failed_run(tmp_path).bundles

    def refusal(*arguments, **keywords):
        assert trace(*arguments, **keywords) == 2 and not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "of another model" in refusal(path, model="resnet8")
    assert "--policy cannot be combined" in refusal(path, "--policy", "O3")
    assert "cannot read" in refusal(tmp_path / "absent.pt")
    torch.save(torch.load(path) | {"format_version": 2}, other := tmp_path / "other.pt")
    assert "upgrade abnkit" in refusal(other)
    torch.save(Network().state_dict(), other)
    assert "not a bundle" in refusal(other)
    other.write_bytes(path.read_bytes()[:999])
    assert "damaged" in refusal(other)
