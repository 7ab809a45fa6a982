"""Tests as much of `python -m tests.gpu` as runs without a GPU."""

import sys

import pytest

from tests.gpu import __main__ as command
from tests.gpu.benchmark import targets
from tests.processes import ROOT, run


def test_the_targets_are_ratios_of_the_right_times():
    def case(name, shape, **times):
        labels = {"case": name, "layout": "planar", "dtype": "float16", "shape": shape}
        return [labels | {"method": method, "seconds": time} for method, time in times.items()]

    rows = case("resnet50", (2, 4), stock=6, InPlaceABN=2, copy=1, compile=4)
    rows += case("large", (2**26,), stock=1, InPlaceABN=8, copy=1)
    assert list(targets(rows).values()) == pytest.approx([3, 0.5, 2])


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
    code += "import tests.gpu.__main__, tests.gpu.benchmark, pytest\n"
    code += f"sys.exit(pytest.main({arguments}))"
    collected = run(code, cwd=ROOT)[0]
    assert "test_graph_capture" in collected and "tests/engine/" in collected
