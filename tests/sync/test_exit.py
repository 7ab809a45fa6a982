"""A destroyed process group takes its threads with it. The torchrun tests check that too."""

import torch
from torch.nn.parallel import DistributedDataParallel

from abnkit import InPlaceABNSync
from abnkit.lab.studies.ranks import run_on_ranks
from tests.sync.exits import forbid_stray_gloo_threads, gloo_threads


def leave_a_model_in_a_cycle():
    forbid_stray_gloo_threads()
    model = DistributedDataParallel(InPlaceABNSync(3))
    model(torch.randn(4, 3)).sum().backward()
    model.own_forward = model.forward
    return gloo_threads()


def test_the_ranks_of_a_study_end_their_group():
    assert all(run_on_ranks(leave_a_model_in_a_cycle, 2))
