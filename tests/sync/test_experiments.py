"""The scripts in experiments/, under the real torchrun."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.torchrun import process_group
from tests.processes import ROOT, child_environment


def torchrun(script, *arguments, ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        *("--module", "tests.sync.exits", ROOT / "experiments" / script),
    ]
    environment = {**os.environ, **child_environment(), "ABNKIT_BACKEND": "native"}
    with subprocess.Popen(
        [*command, *arguments], env=environment, stdout=subprocess.PIPE, text=True
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=180)
        finally:
            launcher.terminate()  # not kill, so that it stops its ranks
    assert launcher.returncode == 0
    return output


def test_example_learns():
    output = torchrun("train_distributed.py", "--device=cpu", "--dtype=float16")
    assert float(re.search(r"2 ranks, accuracy (\S+)", output)[1]) > 0.9


def test_only_the_first_rank_reports_the_sync_benchmark(tmp_path):
    flags = "bench --only sync --batch 1 --rounds 1 --dtypes bf16 --layouts planar --out"
    output = torchrun("../abnkit/__main__.py", *flags.split(), tmp_path)
    rows = json.loads((tmp_path / "bench-sync.json").read_text())["rows"]
    assert [row["method"] for row in rows] == ["InPlaceABNSync", "InPlaceABN"] * 12
    assert output.count("Wrote") == 1


@pytest.mark.parametrize(("ranks", "message"), [(None, "with torchrun"), ("999", "a GPU for each")])
def test_a_wrong_start_is_explained(monkeypatch, ranks, message):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_RANK", "0")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    with pytest.raises(InputError, match=message), process_group("cuda"):
        pass
