"""Random clouds."""

import os

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.functional.scatter.oracle import DTYPES, REDUCTIONS, check_scatter


@settings(
    max_examples=int(os.environ.get("ABNKIT_TEST_EXAMPLES", "40")),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    counts=st.lists(st.integers(0, 3) | st.integers(120, 270), min_size=1, max_size=6),
    channels=st.integers(1, 40),
    dtype=st.sampled_from(DTYPES),
    reduce=st.sampled_from(list(REDUCTIONS)),
    ties=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_cloud(backend, counts, channels, dtype, reduce, ties, seed):
    torch.manual_seed(seed)
    index = torch.repeat_interleave(torch.tensor(counts)) - 1  # the first count is dropped
    src = torch.randn(len(index), channels) * 3
    src = src.round() if ties else src
    check_scatter(src.to(dtype), index[torch.randperm(len(index))], len(counts) - 1, reduce)
