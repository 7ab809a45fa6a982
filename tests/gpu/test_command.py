"""As much of the GPU command as runs without a GPU."""

import json
import sys

import pytest
import torch

from abnkit.lab.bench.gpu import gpu_benchmark
from tests.gpu import __main__ as command
from tests.processes import ROOT, run


def test_benchmark(best, tmp_path):
    small = [(2, 4, 5, 5)]
    summary = gpu_benchmark(torch.device("cpu"), tmp_path, small, [(2, 3, 9, 9)], small)
    over_stock, bandwidth, over_compiled = summary.values()
    assert over_stock > 0 and over_compiled > 0 and bandwidth is None
    assert len(json.loads((tmp_path / "gpu_speed.json").read_text())["seconds"]) == 12


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("", "passed"),
        ("raise SystemExit(3)", "failed"),
        ("import time; time.sleep(60)", "timed out"),
    ],
)
def test_stage_reports_what_happened(code, outcome):
    seconds = 1 if outcome == "timed out" else 60
    assert command.stage([sys.executable, "-c", code], seconds)["outcome"] == outcome


def test_needs_no_optional_package():
    blocked = ["hypothesis", "rich", "matplotlib", "PIL", "sklearn", "nbclient", "timm"]
    arguments = ["-q", "--collect-only", "--disable-plugin-autoload", *command.FOLDERS]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    code += f"import tests.gpu.__main__, pytest; sys.exit(pytest.main({arguments}))"
    assert "test_graph_capture" in run(code, cwd=ROOT)[0]
