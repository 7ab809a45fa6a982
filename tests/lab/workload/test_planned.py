"""The method `planned` and its budget, wherever a method can be named."""

import json

import pytest

from abnkit.cli import main
from abnkit.lab.common.errors import InputError
from abnkit.lab.compare.costs import measure_memory
from tests.lab.sweeps.helpers import cells_of

SMALL = ["--model", "resnet20", "--resolution", "32", "--batch", "16", "--device", "meta"]


def results_of(command, line, folder):
    assert main([command, *SMALL, *line.split(), "--out", str(folder)]) == 0
    return json.loads((folder / f"{command}.json").read_text())


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("", [("planned", 0.3)]),
        ("--budget 0 0.4", [("planned", 0.3), ("compile", 0), ("compile", 0.4)]),
        ("--method stock --budget 0.4", [("compile", 0.4)]),
        ("--method Planned --budget 0.4 .40 1024mib", [("planned", 0.4), ("planned", "1GiB")]),
        (
            "--methods planned,compile --budget min 0.4",
            [("planned", "min"), ("planned", 0.4), ("compile", 0.4)],
        ),
    ],
)
def test_whose_the_budget_is(line, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("abnkit.lab.workload.Workload.check_method", lambda *_: None)
    monkeypatch.setattr("abnkit.lab.compare.comparing._run_trials", lambda *_: None)
    monkeypatch.setattr("abnkit.reports.figures.png_bytes", lambda _: b"")
    found = results_of("compare", line, tmp_path)["methods"]
    assert [(row["method"], row["budget"]) for row in found if row["budget"] is not None] == rows


def test_a_share_and_a_size_bound_the_peak(tmp_path, capsys):
    line = "--method planned --budget 0.4 12MiB min"
    stock, share, size, least = (
        row["peak_bytes"] for row in results_of("compare", line, tmp_path)["methods"]
    )
    assert "planned 12MiB" in capsys.readouterr().out
    assert least < share and 0.3 * stock < share < 0.44 * stock
    assert 9 * 2**20 < size < 1.1 * 12 * 2**20
    alone = results_of("memory", "--method planned --budget 12MiB", tmp_path)
    assert (alone["peak_bytes"], alone["settings"]["budget"]) == (size, "12MiB")
    cell = measure_memory(
        model="resnet20", resolution=32, batch=16, device="meta", method="planned", budget="12MiB"
    )
    assert cell["peak_bytes"] == size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--method compile --budget 8GiB --device cpu", "8GiB is for the method planned"),
        ("--method planned --budget 0", "give min"),
        ("--method planned --budget 30", "a size such as 8GiB"),
        ("--method planned --budget nan", "a size such as 8GiB"),
    ],
)
@pytest.mark.parametrize("command", ["compare", "memory"])
def test_refusals(command, line, message, tmp_path, capsys):
    assert main([command, *SMALL, *line.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


@pytest.mark.parametrize("study", ["memory", "speed", "training"])
def test_each_spelling_of_a_budget_is_one_cell(study):
    budgets = [0.25, "0.25", 1, "8 GiB", "8192mib", 2**33, "500 MB", " Min"]
    cells = cells_of({"study": study, "grid": {"method": "planned", "budget": budgets}})
    assert json.dumps([cell["budget"] for cell in cells]) == '[0.25, 1.0, "8GiB", "500MB", "min"]'
    with pytest.raises(InputError, match="budget must be"):
        cells_of({"study": study, "grid": {"budget": True}})
