import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from abnkit.cli import main
from abnkit.jit import loader
from abnkit.lab.compare import comparing as compare
from abnkit.lab.data import photos
from abnkit.ops import backends
from abnkit.reports import format_bytes
from tests.conftest import BEST
from tests.memory.models import flat

SMALL = ["--model", "resnet8", "--size", "16", "--batch", "4"]


def run_and_read(command, arguments, folder, status=0):
    assert main([command, *arguments, "--out", str(folder)]) == status
    assert Image.open(folder / f"{command}.png").width > 500
    results = json.loads((folder / f"{command}.json").read_text(), parse_constant=pytest.fail)
    assert (results["format"], results["format_version"]) == (f"abnkit.{command}", 1)
    return results


def test_compare(best, tmp_path, capsys):
    flags = "--model resnet20 --activation leaky_relu --size 32 --steps 1"
    results = run_and_read("compare", flags.split(), tmp_path)
    out, err = capsys.readouterr()
    assert "resnet20 with leaky_relu" in out and "held for backward" in out and "528,392" in out
    assert "timing training steps" in err

    stock, checkpoint, inplace, recompute, recompute8, planned = results["methods"]
    for row in (checkpoint, inplace, recompute, planned):
        assert row["held_bytes"] <= 0.60 * stock["held_bytes"]
        assert row["largest_batch"] > 1.5 * stock["largest_batch"]
        assert 0 < row["gradient_error"] < min(1e-3, 2 * stock["gradient_error"])
    assert recompute8["held_bytes"] < checkpoint["held_bytes"]
    assert 10 * stock["gradient_error"] < recompute8["gradient_error"] < 0.1
    naive, abnkit, exact = results["overflow"]
    assert naive["mean"] == "inf"
    assert abnkit["mean"] == pytest.approx(exact["mean"], rel=1e-6)
    assert abnkit["variance"] == pytest.approx(exact["variance"], rel=1e-6)


def test_compare_has_a_default_model_that_every_method_can_handle(tmp_path):
    results = run_and_read("compare", ["--device", "meta", "--method", "stock"], tmp_path)
    assert results["description"] == "resnet50 with leaky_relu, 8 samples of 3x224x224"


def test_compare_a_users_model_by_dtype(tmp_path):
    arguments = ["--model", "tests.memory.models:Segmenter", "--size", "16", "--channels-last"]
    arguments += ["--methods", "Recompute", "--dtype", "fp32,half", "bf16", "--steps", "1"]
    rows = run_and_read("compare", arguments, tmp_path)["methods"]
    assert [row["method"] for row in rows] == ["stock", "recompute"] * 3
    single, half, brain = rows[1::2]
    assert half["held_bytes"] == brain["held_bytes"] < 0.75 * single["held_bytes"]
    assert single["gradient_error"] < 1e-4 < half["gradient_error"] < brain["gradient_error"] < 0.1


def test_compare_a_model_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_signals.py").write_text("from tests.memory.models import signals")
    arguments = ["--model", "my_signals:signals", "--shape", "2x50", "--steps", "0"]
    stock, ours = run_and_read("compare", [*arguments, "--methods", "recompute"], tmp_path)[
        "methods"
    ]
    assert ours["held_bytes"] < stock["held_bytes"] and ours["step_seconds"] is None
    assert 0 < ours["gradient_error"] < 1e-4


def overwrites_its_input():
    return torch.nn.Sequential(torch.nn.ELU(inplace=True), *flat())


def test_compare_goes_on_when_a_method_fails(tmp_path, capsys):
    arguments = ["--model", f"{__name__}:overwrites_its_input", "--device", "meta"]
    rows = run_and_read("compare", arguments, tmp_path, status=1)["methods"]
    assert [row["method"] for row in rows if not row["held_bytes"]] == ["checkpoint"]
    assert "checkpoint in float32: not measured: the model has no blocks" in capsys.readouterr().out


def test_compare_records_that_stock_does_not_fit(tmp_path, monkeypatch):
    def profile_step(step, real=compare.profile_step):
        if (report := real(step)).saved_bytes > 500_000:
            raise torch.OutOfMemoryError
        return report

    monkeypatch.setattr(compare, "profile_step", profile_step)
    arguments = [*SMALL, "--methods", "checkpoint", "--steps", "1"]
    stock, checkpoint = run_and_read("compare", arguments, tmp_path, status=1)["methods"]
    assert stock["failure"] == "not measured: out of memory" and checkpoint["step_seconds"] > 0


def test_compare_with_the_compiler(tmp_path, monkeypatch, capsys):
    """With the compiler's partitioner, which is what reads the budget, but no generated code."""
    real = torch._dynamo.lookup_backend
    partitioner = real("aot_eager_decomp_partition")
    monkeypatch.setattr(
        torch._dynamo,
        "lookup_backend",
        lambda name: partitioner if name == "inductor" else real(name),
    )
    arguments = ["--model", "tests.memory.models:Segmenter", "--size", "16", "--steps", "1"]
    arguments += ["--methods", "stock", "--budget", "1", "0"]
    stock, ample, least = run_and_read("compare", arguments, tmp_path)["methods"]
    assert least["held_bytes"] < 0.5 * ample["held_bytes"] and 0 < least["gradient_error"] < 1e-4
    assert format_bytes(stock["allocator_peak_bytes"]) in capsys.readouterr().out


def test_memory(tmp_path, capsys):
    arguments = ["--model", "resnet18", "--batch", "4096", "--optimizer", "adam", "--memory", "8GB"]
    results = run_and_read("memory", arguments, tmp_path)
    out = capsys.readouterr().out
    assert "layer1.0.relu" in out and f"7.451 GiB: {results['largest_batch']}." in out
    assert results["optimizer_bytes"] == 2 * results["gradient_bytes"] == 8 * 11_689_512
    assert results["saved_bytes"] == sum(layer["saved_bytes"] for layer in results["layers"])
    assert results["peak_bytes"] == max(row["activation_bytes"] for row in results["timeline"])
    assert results["largest_batch"] == pytest.approx(4096 * 8e9 / results["peak_bytes"], rel=0.03)


def test_memory_of_a_method_and_a_policy(tmp_path):
    stock = run_and_read("memory", [*SMALL, "--optimizer", "none"], tmp_path)
    arguments = ["--method", "recompute", "--policy", "o3", "--dtype", "bf16", "--device", "cpu"]
    ours = run_and_read("memory", [*SMALL, *arguments], tmp_path)
    assert ours["saved_bytes"] < 0.35 * stock["saved_bytes"] and stock["optimizer_bytes"] == 0
    assert ours["allocator_peak_bytes"] >= ours["peak_bytes"]


def test_photographs_as_people_keep_them(tmp_path):
    (tmp_path / "trip [2]").mkdir()
    Image.new("L", (30, 50), 128).save(tmp_path / "trip [2]" / "GREY.JPG")
    Image.new("RGBA", (9, 9), (128, 128, 128, 255)).save(tmp_path / "small.png")
    Image.fromarray(np.full((40, 40), 128 << 8, np.uint16)).save(tmp_path / "deep.png")
    (tmp_path / "._small.png").write_text("a resource fork")
    (tmp_path / "notes.txt").write_text("not a picture")
    x, labels, used = photos.crop_batch(photos.photos_in(tmp_path), batch=4, size=16)
    assert (x.shape, labels.tolist(), used) == ((4, 3, 16, 16), [0, 1, 2, 0], 3)
    assert x.min() == x.max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--images", "missing"], "missing is not a folder"),
        (["--images", "empty"], "empty holds no images"),
        (["--images", "broken"], "cannot read the image broken/a.jpg"),
        (["--out", "broken/a.jpg"], "cannot write results to"),
        (["--model", "resnet18", "--batch", "1", "--size", "32"], "one value a channel"),
        (["--model", "resnet5"], "Did you mean 'resnet50'"),
        (["--model", "no_such_module:net"], "No module named 'no_such_module'"),
        (["--model", "tests.memory.models:not_a_model"], "returned int"),
        (["--model", "torch.nn:Linear"], "calling torch.nn:Linear failed"),
        (["--model", "torch.nn:ReLU"], "has no parameters to train"),
        (["--model", "tests.memory.models:flat", "--shape", "5"], "input of shape (4, 5)"),
        (["--model", "tests.memory.models:ReadsValues", "--device", "meta"], "use a real device"),
        (["--weights", "broken/a.jpg"], "cannot read weights from broken/a.jpg"),
        (["--weights", "missing"], "no file of weights"),
        (["--activation", "leaky"], "Did you mean 'leaky_relu'"),
        (["--method", "recomptue"], "Did you mean 'recompute'"),
        (["--method", "compile", "--budget", "2"], "from 0 to 1"),
        (["--method", "compile", "--device", "meta"], "compile needs a real device"),
        (["--dtype", "int8"], "unknown dtype"),
        (["--memory", "lots"], "memory size"),
        (["--device", "cuda:99"], "not available"),
        (["--images", "broken", "--device", "meta"], "cannot be combined"),
    ],
)
@pytest.mark.parametrize("command", ["compare", "memory"])
def test_bad_input_is_refused(command, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "broken"):
        (tmp_path / name).mkdir()
    (tmp_path / "broken" / "a.jpg").write_text("not a picture")
    if command == "compare":
        arguments = ["--methods" if word == "--method" else word for word in arguments]
    assert main([command, "--model", "resnet8", "--batch", "4", "--device", "cpu", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob(f"{command}.*"))


@pytest.mark.parametrize("arguments", [["--batch", "0"], ["--device", "cuda:99"]])
def test_bad_flags(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert arguments[1] in capsys.readouterr().err


def test_doctor(best, capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    for fact in ("compiler", "ninja", "nvcc", "cuDNN", "build.log", f"{BEST} backend", "passed"):
        assert fact in out


def test_doctor_catches_a_wrong_kernel(monkeypatch, capsys):
    cpu = torch.device("cpu")
    real = backends.backend_for(cpu)
    wrong = real.kernels._replace(backward=lambda grad, *rest: real.kernels.backward(-grad, *rest))
    monkeypatch.setitem(backends.chosen, cpu, backends.Backend("wrong", "under test", wrong))
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_doctor_rebuilds_and_clears(tmp_path, monkeypatch, capsys):
    def build(spec, entry, tools):
        entry.folder.mkdir()
        return entry.folder

    monkeypatch.setenv("ABNKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(loader, "build", build)  # tests/jit runs the real one
    assert main(["doctor", "--rebuild"]) == 0
    built = {path.name.split("-")[0] for path in tmp_path.iterdir() if path.is_dir()}
    assert built >= {f"abnkit_{BEST}", "abnkit_node"}
    assert main(["doctor", "--clear-cache"]) == 0
    assert not any(path.is_dir() for path in tmp_path.iterdir())
