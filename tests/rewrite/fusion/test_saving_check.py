"""A saving is kept, or its loss is reported once."""

import pytest
import torch
from torch import nn

import abnkit
from abnkit.lab.workload.methods import apply_method
from tests.rewrite.same import assert_same, blocks, conv, fused, held, images, pair

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_kept_through_convert_sync_batchnorm():
    stock, converted = pair(blocks())
    x = images(8, 4, 16, 16)
    before = held(converted.eval(), x)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(converted)
    assert held(converted.eval(), x) == before
    assert_same(stock, converted)
    assert fused(converted)["1.bn2"] == "add relu" and abnkit.summary(converted).sites[0].sync
    assert type(abnkit.revert(converted)[0].bn) is nn.SyncBatchNorm


def _everywhere(model):
    return nn.modules.module.register_module_forward_hook(lambda *_: None)


def _on_each_layer(model):
    return [module.register_forward_hook(lambda *_: None) for module in model.modules()][-1]


@pytest.mark.parametrize(
    ("hook", "cause"), [(_everywhere, "global module hook.*Remove"), (_on_each_layer, "summary")]
)
def test_hooks_are_reported_once(hook, cause):
    model = pair(blocks())[1]
    model(images())
    with hook(model):
        with torch.no_grad():
            model(images())
        with pytest.warns(UserWarning, match=f"4 of its 4 norm calls.*{cause}") as caught:
            sum(model(x).sum() for x in images(3, 3, 4, 5, 6)).backward()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_few_hooks_and_checkpoints_are_not():
    model = pair(blocks())[1]
    for module in (model[0], model[1], model[0].relu):
        module.register_forward_hook(lambda *_: None)
    model(images()).sum().backward()
    abnkit.convert(apply_method(blocks().double(), "checkpoint"))(images()).sum().backward()


@pytest.mark.parametrize(
    ("norm", "cause"),
    [(nn.LayerNorm(4), "no BatchNorm"), (nn.LazyBatchNorm2d(), "1 as it is lazy")],
)
def test_nothing_to_save(norm, cause):
    with pytest.warns(UserWarning, match=f"nothing to save.*{cause}") as caught:
        abnkit.convert(nn.Sequential(conv(), norm))
    assert [warning.filename for warning in caught] == [__file__]
