"""Real processes: crashes, kills, resuming, two runs at once, GPUs and submitit."""

import math
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest
import torch

import abnkit
from abnkit.lab import read_sweep, sweep
from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.folder import Folder
from abnkit.lab.sweeps.supervisor import visible_gpus
from tests import processes
from tests.lab.sweeps.helpers import TOY, has_ended, made_up, toy, wait_until

FATES = {
    "raise": ("error", "KeyError: 'missing'"),
    "refuse": ("refused", "not with this size"),
    "abort": ("crashed", "signal 9"),
    "exit": ("crashed", "status 7"),
    "allocate": ("out-of-memory", "allocate"),
    "tensor": ("error", "the column area holds a Tensor"),
    "fine": ("ok", ""),
}


def starts(diary):
    lines = diary.read_text().splitlines() if diary.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def test_a_failure_is_a_result_and_the_sweep_goes_on(tmp_path):
    shown = []
    source = toy(fate=list(FATES), size=300, dtype="half", seed=5)
    report = sweep(source, tmp_path, progress=lambda doing, share: shown.append((doing, share)))
    for cell, (status, message) in zip(report.cells, FATES.values(), strict=True):
        assert cell.status == status and message in cell.message
        assert cell.config["seed"] == 5 and cell.config["dtype"] == "float16"
        assert cell.environment["torch"] == torch.__version__ and cell.environment["device"]
        assert cell.environment["abnkit"] == abnkit.__version__
    assert "Traceback" in Folder(tmp_path).log_of(report.cells[0].config).read_text()
    assert shown[-1] == ("7/7 ok fate=fine", 1) and len(shown) == 8

    (row,) = report.cells[-1].rows
    assert row["area"] == math.inf and row["pid"] != os.getpid()
    assert row["noise"] == float(torch.rand((), generator=torch.Generator().manual_seed(5)))
    assert sweep(source, tmp_path, dry_run=True).planned == []
    assert len(sweep(source, tmp_path, dry_run=True, retry=True).planned) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, starting takes most of the limit")
def test_the_time_limit_ends_a_cell_and_what_it_started(forked, tmp_path):
    (hung,) = sweep(toy(fate="hang"), tmp_path, time_limit=2).cells
    assert hung.status == "timeout" and "2 s" in hung.message and hung.seconds >= 2
    rank = int(Folder(tmp_path).log_of(hung.config).read_text().split()[-1])
    wait_until(lambda: has_ended(rank))


def test_only_new_failed_and_damaged_cells_run(forked, tmp_path):
    diary, out = tmp_path / "diary", tmp_path / "out"
    earlier = made_up(
        out, toy(size=[1, 2, 3], diary=diary), lambda cell: "error" if cell["size"] == 2 else []
    )
    Folder(out).file_of(earlier.cells[2].config).write_text('{"format": "abnk')
    larger = toy(size=[5, 4, 3, 2, 1, 6], seed=[0, 1], diary=diary)
    report = sweep(larger, out, retry=True, only={"seed": 0}, limit=4, jobs=2)
    assert sorted(size for size, _ in starts(diary)) == [2, 3, 4, 5]
    assert len({pid for _, pid in starts(diary)}) == 4
    assert report.title().endswith("12 cells (5 ok, 7 pending)")


def start_command(folder, sizes):
    """The study lies beside the sweep file, whose paths are relative to it."""
    (folder / "mine.py").write_text("from tests.lab.sweeps.toys import square\n")
    (folder / "a.toml").write_text(
        f'study = "mine:square"\n[grid]\nsize = {sizes}\ndiary = "diary"\ngate = "gate"\n'
    )
    arguments = ["sweep", str(folder / "a.toml"), "--out", str(folder / "out")]
    return processes.start(f"import sys, abnkit.cli; sys.exit(abnkit.cli.main({arguments}))")


def test_runs_share_a_folder_and_take_over_from_one_that_is_stopped(tmp_path):
    diary, out, sizes = tmp_path / "diary", tmp_path / "out", [1, 2, 3, 4, 5, 6]
    killed = start_command(tmp_path, sizes)
    # A shell's background job inherits an ignored SIGINT.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    interrupted = processes.start(listen + killed.args[-1])

    def wait_for_starts(count):
        wait_until(lambda: len(starts(diary)) == count or killed.poll() or interrupted.poll())

    with ThreadPoolExecutor() as threads:
        try:
            # Each run comes to wait inside a cell, which the others have to pass over.
            wait_for_starts(4)
            cells = [pid for size, pid in starts(diary) if size >= 3]
            last = threads.submit(sweep, tmp_path / "a.toml", out)
            wait_for_starts(5)
            killed.kill()
            interrupted.send_signal(signal.SIGINT)
            processes.finish(killed, -9)
            assert "the same command resumes" in processes.finish(interrupted, 130)[1]
            wait_until(lambda: all(map(has_ended, cells)))
            stopped = read_sweep(out).cells
        finally:
            (tmp_path / "gate").touch()
    assert [cell.status for cell in stopped] == ["ok"] * 2 + ["pending"] * 4
    assert sorted(size for size, _ in starts(diary)) == [1, 2, 3, 3, 4, 4, 5, 6]
    assert last.result().cells[:2] == stopped[:2]
    assert [row["area"] for row in last.result().rows()] == [size**2 for size in sizes]


def test_a_folder_holds_one_study(tmp_path):
    made_up(tmp_path, toy(), lambda cell: [])
    with pytest.raises(InputError, match=f"holds a sweep of {TOY}, not of training"):
        sweep({"study": "training"}, tmp_path)
    with pytest.raises(InputError, match="cannot write results"):
        sweep(toy(), tmp_path / "sweep.json")


def test_cells_are_spread_over_the_visible_gpus(forked, tmp_path, monkeypatch):
    """With pretend cards: this shows who is given which, not that CUDA works."""
    monkeypatch.setenv("PRETEND_GPUS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert visible_gpus() == ["3", "5"]
    cases = [{"seed": [0, 1]}, {"ranks": 4}]
    report = sweep({"study": "tests.lab.sweeps.toys:cards", "case": cases}, tmp_path)
    rows = report.rows()
    assert [set(row["cards"].split(",")) for row in rows] == [{"3"}, {"5"}, {"3", "5"}]
    assert [cell.environment["gpus"] for cell in report.cells] == [1, 1, 2]
    for first, second in combinations(rows, 2):
        assert second["ranks"] == 1 or second["from"] > first["to"]
    with pytest.raises(InputError, match="every cell on the first GPU"):
        sweep(
            {"study": "tests.lab.sweeps.toys:cards"}, tmp_path / "other", executor="submitit-local"
        )


def test_submitit_runs_cells_and_records_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    source = toy(fate=["fine", "exit"], size=3) | {"slurm": {"partition": "unused"}}
    fine, crashed = sweep(source, tmp_path, executor="submitit-local", jobs=2).cells
    assert fine.rows[0]["area"] == 9 and crashed.status == "crashed"
    assert len(list(tmp_path.glob("logs/submitit/*_result.pkl"))) == 2


def test_a_result_that_cannot_be_written_stays_pending(tmp_path):
    source = toy(fate=["fill", "spill", "fine"], shifts=list(range(200)))
    with pytest.raises(InputError, match="File too large; cells left pending: 2"):
        sweep(source, tmp_path)
    assert [cell.status for cell in read_sweep(tmp_path).cells] == ["pending", "pending", "ok"]
    assert len(os.listdir(tmp_path / "cells")) == 1
    assert len(sweep(source, tmp_path, dry_run=True).planned) == 2


def test_the_memory_study(forked, tmp_path):
    grid = {"model": "ResNet8", "method": ["stock", "recompute"], "batch": 2, "resolution": 16}
    report = sweep({"study": "memory", "grid": grid | {"device": "meta"}}, tmp_path)
    stock, recompute = report.rows()
    assert 0 < recompute["held_bytes"] < stock["held_bytes"]
    assert report.plot().axes[0].get_xlabel() == "method"
