"""The benchmark compares like with like, and records what it measured."""

import json
import runpy
import sys

import pytest
import torch

from abnkit.lab.models.voxel_network import torch_scatter
from tests.functional.scatter.oracle import REDUCTIONS, cloud, looped
from tests.processes import ROOT


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_peer_computes_the_same(reduce):
    src, index = cloud(50, 3, 6, torch.float64)
    arguments = (src, index.abs(), 6, reduce)
    torch.testing.assert_close(torch_scatter(*arguments), looped(*arguments))


def test_script(best, tmp_path, monkeypatch, capsys):
    arguments = ["--points=200", "--voxels", "3", "50", "--rounds=1", f"--out={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["scatter_speed.py", *arguments])
    runpy.run_path(str(ROOT / "experiments" / "scatter_speed.py"), run_name="__main__")
    assert "times as fast" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "scatter_speed.json").read_text())["timings"]) == 18
