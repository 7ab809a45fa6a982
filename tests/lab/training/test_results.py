"""The stored results belong to the sweep files, and the manual quotes them."""

import statistics
from collections import defaultdict

import pytest

from abnkit.lab import read_sweep, sweep
from tests.processes import ROOT


@pytest.mark.parametrize("name", ["convergence", "convergence-16bit", "sync"])
def test_the_manual_quotes_the_stored_results(name):
    experiments = ROOT / "experiments"
    report = sweep(
        experiments / f"sweeps/{name}.toml", experiments / "results" / name, dry_run=True
    )
    assert {cell.status for cell in report.cells} == {"ok"}
    by_settings = defaultdict(list)
    for cell in report.cells:
        by_settings[str(cell.config | {"seed": None})].append(100 * cell.rows[-1]["test_accuracy"])
    page = (ROOT / "docs/sweeps.md").read_text()
    for values in by_settings.values():
        spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
        assert f"{statistics.mean(values):.2f}{spread}" in page


def test_the_manual_quotes_what_fits():
    page = (ROOT / "docs/sweeps.md").read_text()
    for row in read_sweep(ROOT / "experiments/results/paper-fit").rows():
        line = next(line for line in page.splitlines() if line.startswith(f"| `{row['model']}` |"))
        quoted = f"| {row['largest_batch']:,} / {row['largest_resolution']:,} |"
        assert quoted in line or row["dtype"] != "float32"
