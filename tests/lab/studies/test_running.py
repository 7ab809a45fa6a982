import math

import pytest

from abnkit.lab.studies import running
from tests.lab.studies.helpers import outcomes_of


def outcomes(**arguments):
    return {outcome.method: outcome for outcome in outcomes_of(running.run(**arguments))}


def test_the_variance_overflows_and_only_eval_shows_it(best):
    found = outcomes(dtypes="fp16", deviations=300, momentum=0.1, steps=30)
    stock = found["stock"]
    # 90,000 * (1 - 0.9**step) passes 65,504 at step 13.
    assert (stock.overflow_step, stock.running_var) == (13, math.inf)
    assert (stock.training, stock.eval) == ("right", "inaccurate")
    assert found["abnkit"].running_var == pytest.approx(90_000 * (1 - 0.9**30), rel=0.03)
    assert (found["abnkit"].overflow_step, found["abnkit"].eval) == (None, "right")


def test_updates_stall(best):
    found = outcomes(dtypes="bf16", deviations=3, steps=300)
    assert found["stock"].running_mean < 7 and found["stock"].stalled_share > 0.4
    assert found["stock"].eval == "inaccurate"
    for method in ("buffers32", "norm32", "abnkit"):
        assert found[method].running_mean == pytest.approx(found["float64"].running_mean, rel=1e-5)
        assert found[method].running_var == pytest.approx(found["float64"].running_var, rel=1e-5)
        assert found[method].stalled_share < 0.01


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_mismatch_waits_for_eval(best, dtype):
    found = outcomes(dtypes=dtype, deviations=3, steps=2)
    assert (found["buffers32"].training, found["buffers32"].eval) == ("right", "raises")
    assert "dtype" in found["buffers32"].message
    assert found["abnkit"].eval == found["norm32"].eval == "right"
