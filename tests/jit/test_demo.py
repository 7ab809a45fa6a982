"""Checks what `make demo` installs and runs, with a fake GPU and environment."""

import os
import shutil
import subprocess

import pytest

from tests.jit.test_loader import script
from tests.processes import ROOT


@pytest.mark.skipif(not shutil.which("make"), reason="make is not on PATH")
@pytest.mark.parametrize(
    ("cards", "torch_status", "options"),
    [
        ("No devices found.", 0, ""),
        ("GPU 0: H100", 0, " --device cuda"),
        ("GPU 0: K80", 1, " --device cpu"),
    ],
)
def test_demo_takes_a_card_that_torch_can_use(tmp_path, cards, torch_status, options):
    (tools := tmp_path / "bin").mkdir()
    script(tools / "nvidia-smi", f"echo {cards}")
    script(tools / "python", f"exit {torch_status}")
    for name in ("pip", "abnkit"):
        script(tools / name, f'echo {name} "$@"')
    command = ["make", "-s", "demo", f"VENV={tmp_path}", "PYTHON=true", "ARGS="]
    environment = {"PATH": os.pathsep.join([str(tools), os.environ["PATH"]])}
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    assert lines[-1] == f"abnkit compare{options}"
    assert any(".[cuda]" in line for line in lines) == bool(options)
