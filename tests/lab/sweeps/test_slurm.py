"""The slurm executor, through submitit, on a stand-in for Slurm's commands."""

import os
import signal

import pytest

from abnkit.lab import read_sweep, sweep
from abnkit.lab.common.errors import InputError
from tests import processes
from tests.lab.sweeps.helpers import has_ended, toy, wait_until
from tests.lab.sweeps.slurm_stand_in import Slurm

CARDS = "tests.lab.sweeps.toys:cards"
HELD = ["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "PENDING|launch failed requeued held"]
NOT_THE_STUDYS_FAULT = [
    *("CANCELLED by 7", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE", "REVOKED", "COMPLETED"),
    *("UNKNOWN", "A_NEW_STATE", "", *HELD),
]
FAILURES = {"OUT_OF_MEMORY": "out-of-memory", "TIMEOUT": "timeout", "FAILED": "crashed"}


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    return Slurm(tmp_path / "slurm", monkeypatch)


def test_every_last_state_ends_the_wait(slurm, tmp_path):
    states = [*FAILURES, *NOT_THE_STUDYS_FAULT]
    slurm.schedule = lambda: slurm.states.update(zip(slurm.states, states, strict=True))
    source = toy(seed=list(range(len(states))))
    report = sweep(source, tmp_path, executor="slurm")
    pending = len(NOT_THE_STUDYS_FAULT)
    assert [c.status for c in report.cells] == [*FAILURES.values(), *["pending"] * pending]
    assert len(report.unfinished) == pending and "ended as PREEMPTED" in str(report)
    assert slurm.cancelled() == list(slurm.states)[-len(HELD) :]
    assert len(sweep(source, tmp_path, dry_run=True).planned) == pending


@pytest.mark.parametrize("down", [(), ("accounts",), ("queue",)])
def test_a_job_that_may_still_run_is_waited_for(slurm, tmp_path, monkeypatch, down):
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    life = ["", *["PENDING|Priority"] * 20, "RUNNING", *["SUSPENDED"] * 20, "PREEMPTED", "REQUEUED"]
    life += ["RUNNING", "NODE_FAIL", "PENDING", "COMPLETING"]
    slurm.down = down
    slurm.schedule = lambda: slurm.states.update({"1": life.pop(0) if life else "CANCELLED"})
    (cell,) = sweep(toy(), tmp_path, executor="slurm").cells
    assert not life and cell.status == "pending" and not slurm.cancelled()


def test_an_outage_is_waited_out_but_not_for_ever(slurm, tmp_path):
    slurm.down = ("accounts", "queue")
    assert "ended as UNKNOWN" in sweep(toy(), tmp_path, executor="slurm").unfinished[0]
    assert slurm.minutes > 15


def test_jobs_limits_the_whole_sweep(slurm, tmp_path):
    """Cells that need different numbers of cards cannot share an array."""
    at_once = []

    def end_one():
        at_once.append(len(live := [j for j, state in slurm.states.items() if state == "PENDING"]))
        slurm.states[live[0]] = "TIMEOUT"

    slurm.schedule = end_one
    source = {"study": CARDS, "grid": {"seed": [0, 1, 2], "ranks": [1, 2, 4]}}
    assert "9 timeout" in sweep(source, tmp_path, executor="slurm", jobs=4).title()
    assert max(at_once) == 4


def test_the_script_has_the_settings_and_ctrl_c_cancels(slurm, tmp_path):
    settings = {"Partition": "gpu", "mem_gb": 32, "cpus_per_task": 4, "setup": "module load cuda"}
    settings |= {"account": "a", "qos": "q", "constraint": "c", "exclude": "n1"}
    source = {"study": CARDS, "grid": {"seed": [0, 1, 2], "ranks": 2}}
    source["slurm"] = settings | {"sbatch": {"nice": 5}}
    slurm.schedule = lambda: signal.default_int_handler(signal.SIGINT, None)
    with pytest.raises(KeyboardInterrupt):
        sweep(source, tmp_path, executor="slurm", jobs=2, time_limit="30m")
    (script,) = slurm.scripts().values()
    flags = "partition=gpu mem=32GB cpus-per-task=4 gpus-per-node=2 time=40 nice=5 exclude=n1"
    assert all(f"#SBATCH --{flag}\n" in script for flag in [*flags.split(), "array=0-2%2"])
    assert "\nmodule load cuda\n" in script
    assert slurm.cancelled() == ["1_0", "1_1", "1_2"]


def test_a_preempted_job_stores_nothing_and_runs_when_requeued(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    diary, gate = tmp_path / "diary", tmp_path / "gate"

    def preempt_then_run():
        job = slurm.start("1")
        if slurm.minutes == 1:
            wait_until(lambda: (diary.exists() and diary.read_text()) or job.poll() is not None)
            cell = int(diary.read_text().split()[1])
            os.kill(cell, signal.SIGTERM)  # Slurm signals each process, in no set order
            job.terminate()
            job.wait(60)
            assert has_ended(cell) and read_sweep(tmp_path).cells[0].status == "pending"
            gate.touch()
        else:
            assert job.wait(300) == 0

    slurm.schedule = preempt_then_run
    report = sweep(toy(size=3, diary=diary, gate=gate), tmp_path, executor="slurm")
    assert report.rows()[0]["area"] == 9 and not report.unfinished


@pytest.mark.parametrize("name", [pytest.param("USR1", marks=pytest.mark.exhaustive), "USR2"])
def test_a_job_outlasts_submitits_warning(slurm, tmp_path, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", str(processes.ROOT))
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", name)
    diary, gate = tmp_path / "diary", tmp_path / "gate"

    def warn_while_it_runs():
        job = slurm.start("1")
        wait_until(lambda: (diary.exists() and diary.read_text()) or job.poll() is not None)
        job.send_signal(signal.Signals[f"SIG{name}"])
        gate.touch()
        assert job.wait(300) == 0

    slurm.schedule = warn_while_it_runs
    report = sweep(toy(size=3, diary=diary, gate=gate), tmp_path, executor="slurm")
    assert report.rows()[0]["area"] == 9 and slurm.minutes == 1


def test_slurm_must_be_there(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="needs sbatch"):
        sweep(toy(), tmp_path / "out", executor="slurm")
    assert not (tmp_path / "out").exists()
