import math
import os
import time
from functools import partial

import pytest
import torch.distributed as dist

import abnkit
from abnkit.lab.common.errors import InputError
from abnkit.lab.studies import counts
from abnkit.lab.studies.ranks import run_on_ranks
from tests.lab.forking import forked_launches
from tests.lab.studies.helpers import outcomes_of


@pytest.fixture(scope="module")
def outcomes():
    with forked_launches():
        report = counts.run(counts=(256, 257, 2048, 2049, 65_504, 80_000, 140_000))
    return {(o.transport, o.dtype, o.count, o.method): o for o in outcomes_of(report)}


@pytest.mark.parametrize("transport", ["gloo", "replicas"])
def test_counts_round_and_then_overflow(outcomes, transport):
    def outcome(dtype, count, method="total16"):
        found = outcomes[transport, dtype, count, method]
        return found.held_count, found.verdict

    assert outcome("float16", 2048) == (2048, "right")
    assert outcome("float16", 2049) == (2048, "inaccurate")
    assert outcome("bfloat16", 257) == (256, "inaccurate")
    assert outcome("float16", 65_504) == (65_504, "right")
    assert outcome("float16", 80_000) == (math.inf, "inaccurate")
    assert outcome("float16", 80_000, "counts16") == (80_000, "right")
    assert outcome("float16", 140_000, "counts16") == (math.inf, "non-finite")


def test_abnkit_is_right_at_every_count(outcomes):
    errors = [o.error for o in outcomes.values() if o.method == "abnkit"]
    assert len(errors) == 28 and all(error < 1e-5 for error in errors)


def test_uneven_replicas(best):
    report = counts.run(dtypes="fp16", counts=(5, 70_001), ranks=5, transports="replicas")
    assert [o.verdict for o in outcomes_of(report) if o.method == "abnkit"] == ["right", "right"]


def test_too_few_values():
    with pytest.raises(InputError, match="too few to give each of 3 ranks one"):
        counts.run(counts=2, ranks=3)


def fail_on_one_rank(folder):
    (folder / str(os.getpid())).write_text(abnkit.backend())
    dist.barrier()
    if dist.get_rank() == 1:
        raise ValueError("the second rank's complaint")
    time.sleep(600)


def test_a_failed_rank_is_named_and_the_others_are_stopped(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)rank 1 ended.*the second rank's complaint"):
        run_on_ranks(partial(fail_on_one_rank, tmp_path), 2)
    assert [path.read_text() for path in tmp_path.iterdir()] == [abnkit.backend()] * 2
    assert not any(os.path.exists(f"/proc/{path.name}") for path in tmp_path.iterdir())
