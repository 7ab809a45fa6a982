import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import abnkit
from tests.precision.models import Apply
from tests.precision.monitor.runs import Network, assert_identical, made, state_of, train
from tests.sync.ranks import Ranks


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


def one_rank_overflows(sync, scale, folder):
    def network():
        return abnkit.convert(Network(), sync=True) if sync else Network()

    states = []
    for monitored in (False, True):
        model, optimizer, scaler = made(scale, network)
        wrapped = DistributedDataParallel(model)
        # The ranks sample at different steps, so a collective in a replay would hang.
        watch = abnkit.monitor_precision(
            wrapped, optimizer, every=2 + dist.get_rank(), folder=folder
        )
        with (
            warnings.catch_warnings(action="ignore"),
            watch if monitored else nullcontext() as report,
        ):
            train(wrapped, optimizer, scaler, 5, {6: 500} if dist.get_rank() else {}, parts=2)
        states.append(state_of(model, optimizer, scaler))
    assert_identical(*states)
    return report


@pytest.mark.parametrize(("sync", "scale"), [(False, 64.0), (False, None), (True, 64.0)])
def test_the_report_names_the_rank(two, sync, scale, tmp_path):
    healthy, faulty = two.run(one_rank_overflows, sync, scale, tmp_path, native=sync)
    assert (faulty.first.rank, faulty.first.step, faulty.first.module) == (1, 3, "square")
    assert "3, rank 1" in str(faulty) and not faulty.remarks and healthy.first is None
    assert healthy.scaler_skips == 1 or "another rank" in healthy.remarks[0]
    names = ["precision-rank0.jsonl", "precision-rank1.jsonl", "step-3-rank1.pt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names


def cannot_be_replayed(sharded):
    def reduced(x):
        dist.all_reduce(total := x.detach().clone())
        return x / total

    model = nn.Sequential(nn.Linear(2, 2), nn.Identity() if sharded else Apply(reduced))
    if sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters())
    watch = abnkit.monitor_precision(model, optimizer, every=1 + dist.get_rank())
    with warnings.catch_warnings(action="ignore"), watch as report:
        for gain in (1, 1, torch.inf):
            (model(torch.ones(2)).sum() * gain).backward()
            optimizer.step()
    return report


@pytest.mark.parametrize(("sharded", "why"), [(False, "c10d.allreduce_"), (True, "FSDP")])
def test_a_replay_stops_short_of_a_collective(two, sharded, why):
    for report in two.run(cannot_be_replayed, sharded, native=False):
        assert why in report.remarks[0] and report.non_finite_steps == 1
