import pytest
import torch

from abnkit.lab.studies import STUDIES


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 8), ("float16", 11)])
def test_an_update_is_lost_where_it_is_under_half_the_spacing(dtype, bits):
    """Adam's first update is the learning rate, so it is lost in weights from 2^-5 on."""
    report = STUDIES["lost-updates"].run(
        dtypes=(dtype, "float32"), rates=0.75 * 2.0 ** (-5 - bits), steps=1
    )
    narrow, wide = report.rows()
    expected = 2 * float(torch.special.ndtr(torch.tensor(-(2**-5) / 0.02)))
    assert narrow["lost"] == narrow["never_moved"] == pytest.approx(expected, abs=0.02)
    assert wide["lost"] == 0 and wide["progress"] == pytest.approx(1, abs=1e-3)
    assert [line.get_ydata()[0] for line in report.plot().axes[0].lines] == [narrow["lost"], 0]
