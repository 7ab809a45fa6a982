import math

import pytest
import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.studies import accuracy, sum_size
from abnkit.lab.studies.accuracy import Statistics
from tests.lab.studies.helpers import outcomes_of


def estimates(dtype, count, mean, deviation):
    device = str(torch.get_default_device())
    with torch.device("cpu"):
        report = sum_size.run(
            dtypes=dtype, counts=count, means=mean, deviations=deviation, device=device
        )
    return {estimate.method: estimate for estimate in outcomes_of(report)}


def test_half_a_million_values(best_or_gpu):
    found = estimates("fp16", 528_392, 3, 1)
    assert found["sums16"].found_mean == math.inf and found["sums16"].verdict == "non-finite"
    assert (found["size16"].found_mean, found["size16"].verdict) == (0, "inaccurate")
    assert found["accumulator16"].found_mean < 0.1
    for method in ("sums32", "welford", "abnkit", "float64"):
        assert found[method].error < 1e-5
        assert (found[method].found_mean, found[method].found_variance) == pytest.approx(
            (3, 1), abs=0.01
        )


def test_the_size_overflows_where_float16_does(best):
    assert estimates("fp16", 65_519, 0, 1)["size16"].verdict == "right"
    assert estimates("fp16", 65_520, 0, 1)["size16"].found_variance == 0
    assert estimates("bf16", 65_520, 0, 1)["size16"].verdict == "right"


def test_float32_sums_cancel_where_welford_does_not(best):
    found = estimates("fp16", 5000, 1000, 0.5)
    assert found["sums32"].verdict != "right"
    assert found["welford"].verdict == found["abnkit"].verdict == "right"


def test_group_norm_loses_a_large_mean(best):
    found = estimates("bf16", 5000, 1000, 1)
    assert found["groupnorm"].verdict == "inaccurate" and found["groupnormact"].error < 1e-5
    assert estimates("fp16", 70_000, 0, 1)["groupnorm"].verdict == "right"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_sum_accumulates_in_what_the_study_says(dtype):
    x = (torch.rand(6000) + 0.5).to(dtype)
    total = torch.zeros((), dtype=dtype)
    for value in x:
        total += value
    assert sum_size.running_sum(x) == total < 0.9 * x.double().sum()
    assert x.sum() == x.double().sum().to(dtype)


@pytest.mark.parametrize("count", [2, 1023, 1025, 3000])
def test_ragged_counts(best, count):
    found = estimates("bf16", count, 3, 1)
    assert max(found["welford"].error, found["abnkit"].error) < 1e-5


def test_errors_are_in_deviations():
    exact = Statistics(10, 4)
    assert accuracy.statistics_error(Statistics(11, 4), exact) == pytest.approx(0.5, rel=1e-4)
    assert accuracy.statistics_error(Statistics(10, 9), exact) == pytest.approx(0.5, rel=1e-4)
    assert math.isnan(accuracy.statistics_error(Statistics(10, -1), exact))


def test_a_large_grid_is_shown_as_counts_of_accuracy_classes():
    report = sum_size.run(dtypes="fp16", counts=(16, 64, 70_000), means=0, deviations=(1, 2, 3))
    assert len(report.rows()) == 81
    row = next(row for row in report.shown_rows() if row["method"] == "size16")
    assert (row["right"], row["inaccurate"], row["fails from count"]) == (6, 3, 70_000)


def test_values_that_the_dtype_cannot_hold():
    with pytest.raises(InputError, match="do not fit in float16, whose largest is 65504"):
        sum_size.run(means=1e5)
