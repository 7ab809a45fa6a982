import json
import math

import pytest

from abnkit.cli import main
from abnkit.lab import sweep
from abnkit.lab.common.errors import InputError
from abnkit.lab.studies import compare_precision

MODEL = "tests.precision.models:attention_network"


def test_the_command_names_the_cure(tmp_path, capsys):
    flags = ["--model", MODEL, "--model-args", "gain=400", "--shape", "6x8", "--out", str(tmp_path)]
    assert main(["overflow", "compare-precision", *flags, "--by-layer"]) == 0
    out = capsys.readouterr().out
    assert "keep_float32(model, ['2'])" in out and "CUDA's op lists" in out
    rows = json.loads((tmp_path / "compare-precision.json").read_text())["rows"]
    assert {row["module"] for row in rows if float(row["float16 added"] or 0) == math.inf} == {"2"}


def test_a_sweep(forked, tmp_path):
    grid = {"model": MODEL, "model_args": [{"gain": 1}, {"gain": 400}], "shape": "6x8"}
    rows = sweep({"study": "compare-precision", "grid": grid}, tmp_path).rows()
    assert [row["finite"] for row in rows if row["run"] == "float16"] == [True, False]
    cures = [(row["float32_modules"], row["accurate"]) for row in rows if row["run"] == "cured"]
    assert cures == [("", True), ("2", True)]


def test_a_batch_that_does_not_suit_the_model():
    with pytest.raises(InputError, match=r"failed on an input of shape \(4, 5\)"):
        compare_precision.run(model=MODEL, model_args="gain=1", shape=(4, 5))
