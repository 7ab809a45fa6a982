"""`profile_memory` under `fully_shard`, on two real ranks."""

import copy

import pytest
import torch
from torch import nn

import abnkit
from tests.memory.models import unit
from tests.sync.ranks import Ranks
from tests.sync.test_sharded import gradients, shard, whole

pytestmark = pytest.mark.slow


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.units = nn.ModuleList(unit(32, 32) for _ in range(6))
        self.head = nn.Conv2d(32, 2, 1)

    def forward(self, x):
        for each in self.units:
            x = each(x)
        return self.head(x)


def profile_between_steps():
    torch.manual_seed(0)
    plain, x = Stack(), torch.randn(4, 32, 8, 8)
    model, twin = (shard(copy.deepcopy(plain), 2, (nn.Sequential,)) for _ in range(2))
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, twin)]
    reports = [abnkit.profile_memory(plain, x, optimizer="adam")]
    for _ in range(2):  # before FSDP's first step, and with gradients accumulated
        reports.append(abnkit.profile_memory(model, x, optimizer=optimizers[0]))
        with pytest.raises(ValueError, match="cannot be cast"):
            abnkit.profile_memory(model, x, precision=torch.float64)
        with pytest.raises(ZeroDivisionError):
            abnkit.profile_memory(model, x, loss=lambda _: 1 / 0)
        assert torch.equal(gradients(model, x), gradients(twin, x))
        for optimizer in optimizers:
            optimizer.step()
    for each in (model, twin):
        each(x)  # leaves the root gathered, which `state_dict` has to undo
    for ours, theirs in zip(model.state_dict().values(), twin.state_dict().values(), strict=True):
        assert type(ours) is type(theirs) and torch.equal(whole(ours), whole(theirs))
    return reports


def test_a_rank_has_its_activations_and_its_share_of_the_rest():
    with Ranks(2) as two:
        plain, *reports = two.run(profile_between_steps, native=False)[0]
    one_unit = plain.parameter_bytes / 6
    for report in reports:
        assert (report.saved_bytes, report.layers) == (plain.saved_bytes, plain.layers)
        assert report.peak_bytes == pytest.approx(plain.peak_bytes, rel=0.01)
        for name in ("parameter_bytes", "gradient_bytes", "optimizer_bytes"):
            assert getattr(report, name) == pytest.approx(getattr(plain, name) / 2, rel=0.02)
        gathered = max(m.update_bytes for m in report.timeline if m.phase != "optimizer")
        assert one_unit < gathered < 5 * one_unit
