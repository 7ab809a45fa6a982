"""One way to name a workload, in the commands, the studies and sweep files."""

import argparse
import json

import pytest
import torch
from torch import nn

from abnkit.cli import main
from abnkit.cli.workload import add_workload_arguments, workload_from
from abnkit.lab.common.errors import InputError
from abnkit.lab.compare.costs import measure_memory
from abnkit.lab.studies import inversion, policies
from abnkit.lab.workload.arguments import model_keywords, read_model_args
from tests.lab.sweeps.helpers import cells_of


class Detector(nn.Module):
    def __init__(self, widths=(4, 4), name="plain"):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, widths[0], 1), nn.BatchNorm2d(widths[0]), nn.ReLU())
        self.head = nn.Conv2d(widths[0], widths[1], 1)

    def forward(self, images, targets):
        scores = self.head(self.body(torch.stack(images))).mean((1, 2, 3))
        return {"boxes": (scores - torch.stack([t["area"] for t in targets])).square().mean()}


def scenes(batch, resolution=8):
    images = [torch.randn(3, resolution, resolution) for _ in range(batch)]
    return images, [{"area": torch.rand(())} for _ in range(batch)]


def five_scenes():
    return dict(zip(("images", "targets"), scenes(5), strict=True))


def boxes(output):
    return output["boxes"]


def named(*names):
    return {key: f"{__name__}:{name}" for key, name in zip(("model", "inputs", "loss"), names)}  # noqa: B905


DETECTOR = named("Detector", "scenes", "boxes")
FIXED = named("Detector", "five_scenes")


def flags(values):
    return [word for key, value in values.items() for word in (f"--{key}", value)]


def parsed(line, synthetic):
    parser = argparse.ArgumentParser()
    add_workload_arguments(parser, None if synthetic else 8, synthetic=synthetic)
    return workload_from(parser.parse_args(["--model", "torch.nn:Identity", *line.split()]))


@pytest.mark.parametrize(
    ("line", "measured", "traced"),
    [
        ("--shape 2x5x7", (8, 2, 5, 7), (4, 2, 5, 7)),
        ("--shape 2X5 --batch 3", (3, 2, 5), (3, 2, 5)),
        ("--shape 6 2 5", (6, 2, 5), (6, 2, 5)),
        ("--shape 6 2 5 --batch 6", (6, 2, 5), (6, 2, 5)),
        ("--shape 6", (8, 6), (6,)),
        ("--shape 6,2,5", (8, 6, 2, 5), (6, 2, 5)),
        ("--size 9", (8, 3, 9, 9), (4, 3, 9, 9)),
        ("--resolution 9 --batch 2", (2, 3, 9, 9), (2, 3, 9, 9)),
    ],
)
def test_shapes(line, measured, traced):
    assert (parsed(line, False).batch_shape, parsed(line, True).batch_shape) == (measured, traced)


@pytest.mark.parametrize(
    "given",
    [
        ["widths=8,2", "name=a b", "deep=True"],
        "deep=true name='a b' widths=(8, 2)",
        {"name": "a b", "widths": (8, 2), "deep": True},
    ],
)
def test_model_args_as_people_write_them(given):
    written = read_model_args(given)
    assert written == read_model_args(written) == ("deep=True", "name='a b'", "widths=(8, 2)")
    assert model_keywords(written) == {"deep": True, "name": "a b", "widths": (8, 2)}


def test_text_in_model_args_stays_text():
    given = {"a": "12", "b": "none", "c": "x, d=1", "e": "__import__('os')", "f": "timm/vit.a1"}
    assert model_keywords(read_model_args(given)) == given


def test_a_detector_in_the_commands(tmp_path, capsys):
    def results(command, *arguments):
        assert main([command, *arguments, "--out", str(tmp_path)]) == 0
        return json.loads((tmp_path / f"{command}.json").read_text())

    narrow = results("memory", *flags(DETECTOR))
    wide = results("memory", *flags(DETECTOR), "--model-args", "widths=40,4", "--batch", "2")
    assert (narrow["batch"], wide["batch"]) == (32, 2)
    assert wide["gradient_bytes"] == 4 * (40 * 4 + 40 * 2 + 4 * 41)
    rows = results("compare", *flags(FIXED), "--method", "recompute", "--dtypes", "fp32")["methods"]
    assert "5 samples from" in capsys.readouterr().out
    assert rows[1]["held_bytes"] <= rows[0]["held_bytes"] and rows[1]["gradient_error"] < 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*flags(FIXED), "--batch", "2"], "returns 5 samples"),
        ([*flags(FIXED), "--size", "64"], "no parameter named resolution"),
        (["--shape", "4", "3", "8", "8", "--batch", "2"], "starts with a batch of 4"),
        (["--shape", "3x0"], "shape must be"),
        (["--shape", "3x8x8", "--size", "8"], "cannot be combined"),
        (["--model-args", "wide"], "takes key=value"),
        (["--model-args", "a=1", "a=2"], "a is given twice"),
        (["--model-args", "depth=3"], "unexpected keyword argument 'depth'"),
        (["--inputs", "scenes"], "inputs: expected package.module:function"),
        (["--loss", f"{__name__}:absent"], "cannot load the loss"),
    ],
)
def test_refusals(arguments, message, tmp_path, capsys):
    assert main(["memory", "--model", "resnet8", *arguments, "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_a_detector_in_the_studies():
    two, six = (measure_memory(**DETECTOR, batch=n, resolution=32) for n in (2, 6))
    assert six["held_bytes"] == pytest.approx(3 * two["held_bytes"], rel=0.01)
    assert six["largest_batch"] == pytest.approx(two["largest_batch"], rel=0.01)
    report = policies.run(**DETECTOR, batch=3, policy="O0", method="stock", cudnn=True, steps=2)
    assert report.rows()[0]["last_loss"] > 0
    report = inversion.run(**FIXED, model_args="widths=2,2", dtype="float32")
    assert {row["layer"] for row in report.rows()} == {"body.1"}


def test_a_sweep_file_names_the_same():
    def cells(study="memory", **grid):
        return cells_of({"study": study, "grid": grid})

    assert cells(size=64, dtypes="bf16", methods=["stock"]) == cells(resolution=64, dtype="bf16")
    assert cells(shape=[2, 1, 9, 9]) == cells(shape="1x9x9", batch=2)
    assert [cell["shape"] for cell in cells(shape=["1x9", "2x9"])] == ["1x9", "2x9"]
    assert [cell["shape"] for cell in cells("policies", shape=[2, 1, 9, 9])] == [[2, 1, 9, 9]]
    assert cells(model_args={"b": 1, "a": [2]}) == cells(model_args=["a=[2]", "b=1"])
    assert len(cells(model_args=[{"a": 1}, {"a": 2}, {}])) == 3
    assert [cell["batch"] for cell in cells(**FIXED)] == [None]
    with pytest.raises(InputError, match="batch varies"):
        cells(**FIXED, batch=[2, 4])
    with pytest.raises(InputError, match="starts with a batch of 2"):
        cells(shape=[2, 1, 9], batch=[2, 4])
