import json
import runpy
import sys

import pytest

from abnkit.cli import main
from tests.processes import ROOT

MODELS = """
import torch
from torch import nn

class Energy(nn.Module):
    def forward(self, x):
        return x / (x * x).sum().sqrt()

def energy():
    return nn.Sequential(nn.Conv2d(3, 8, 1), Energy())

class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)

    def forward(self, ids, gain):
        return {"logits": self.embedding(ids) * gain}

def batch():
    return {"ids": torch.arange(5), "gain": torch.tensor([6e4])}

def loss(output):
    return output["logits"].float().mean()

def steep():
    return nn.Linear(4, 4)

def mixed():
    return nn.Sequential(nn.Linear(4, 4).half(), nn.Linear(4, 4))

class EvalOnly(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x if self.training else x.float())
"""


@pytest.fixture
def trace(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def call(*flags, status=0):
        assert main(["overflow", "trace", "--out", "out", *flags]) == status
        printed = capsys.readouterr()
        if status:
            assert not list(tmp_path.glob("out/*"))
            return printed.err
        return printed.out, json.loads((tmp_path / "out/trace.json").read_text())["traces"]

    yield call
    sys.modules.pop("my_models", None)


def test_predicts_and_then_finds_an_overflow(trace, tmp_path):
    out, traces = trace("--model", "my_models:energy", "--input-scale", "10")
    assert "would first overflow in the activation of 1" in out and "my_models.py:7" in out
    assert not traces["O0"]["findings"] and traces["O0"]["safe_loss_scales"]
    first = traces["O3"]["findings"][0]
    assert (first["module"], first["op"], first["phase"]) == ("1", "aten.sum", "forward")
    assert (tmp_path / "out/trace.png").read_bytes().startswith(b"\x89PNG")


def test_the_default_loss_scale_raises_no_false_alarm(trace):
    flags = ("--model", "my_models:steep", "--input-scale", "100", "--policy", "o1", "O0")
    assert not trace(*flags)[1]["O1"]["findings"]
    scaled = trace(*flags, "--loss-scale", "65536")[1]["O1"]
    assert scaled["scaler_skips"][0]["loss_scale"] == 65536 and not scaled["findings"]


def test_autocast_follows_cudas_lists_unless_told_otherwise(trace):
    flags = ("--model", "my_models:energy", "--input-scale", "10", "--policy", "O1")
    out, traces = trace(*flags)
    assert not traces["O1"]["findings"] and "CUDA's op lists" in out
    out, traces = trace(*flags, "--autocast-lists", "cpu")
    assert traces["O1"]["findings"][0]["op"] == "aten.sum" and "the CPU's op lists" in out


def test_the_users_batch_and_loss(trace):
    flags = ("--inputs", "my_models:batch", "--loss", "my_models:loss", "--policy", "O2")
    _, traces = trace("--model", "my_models:Tokens", *flags)
    assert traces["O2"]["findings"][0]["op"] == "aten.mul"


@pytest.mark.parametrize(("name", "policy"), [("mixed", "as-built"), ("EvalOnly", "O3")])
def test_a_mismatch(trace, name, policy):
    out, traces = trace("--model", f"my_models:{name}", "--policy", policy)
    assert traces[policy]["findings"][0]["kind"] == "dtype mismatch" and "float32_op" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["my_models:energie"], "cannot load"),
        (["my_models:Tokens"], "--shape or --inputs"),
        (["my_models:mixed", "--shape", "2", "3"], "shape (2, 3)"),
        (["my_models:energy", "--policy", "O5"], "unknown policy"),
        (["my_models:energy", "--dtype", "float32"], "unknown dtype"),
        (["my_models:energy", "--dtype", "tf32"], "abnkit overflow compare-precision"),
        (["my_models:energy", "--inputs", "my_models:loss"], "calling my_models:loss failed"),
    ],
)
def test_bad_input(trace, flags, message):
    assert message in trace("--model", *flags, status=2)


@pytest.mark.parametrize(
    ("dtype", "bits"), [("TF32", 11), ("float8-e4m3fn", 4), ("float8_e5m2", 3)]
)
def test_the_comparison_takes_formats_that_no_policy_has(trace, dtype, bits, tmp_path):
    flags = ["--model", "my_models:steep", "--dtype", dtype, "--out", "out"]
    assert main(["overflow", "compare-precision", *flags]) == 0
    step, _ = json.loads((tmp_path / "out/compare-precision.json").read_text())["rows"]
    assert step["run"] == dtype.lower().replace("-", "_")
    assert 2**-bits / 16 < step["output_error"] < 2**-bits


def test_the_overhead_script(tmp_path, monkeypatch):
    flags = ["--cases", "tiny", "--rounds", "1", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["trace_overhead.py", *flags])
    runpy.run_path(str(ROOT / "experiments/trace_overhead.py"), run_name="__main__")
    (row,) = json.loads((tmp_path / "trace_overhead.json").read_text())["rows"]
    assert row["ratio"] == row["traced_seconds"] / row["plain_seconds"]
