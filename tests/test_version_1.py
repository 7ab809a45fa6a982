"""What commits 66e00a3 and 600957e stored.

Never rewrite tests/version-1 or version-2: a new format gets a folder of its own.
"""

import pickle
import pickletools

import pytest
import torch
from torch import nn

import abnkit
from abnkit import _pickles
from abnkit.lab.models import build_model
from abnkit.precision import Policy
from tests.processes import ROOT

FUSED = {"converted": ["norm + relu", "norm + silu"], "inplace and sync": ["norm + leaky_relu"]}


@pytest.mark.parametrize("name", ["converted", "inplace and sync", "layers", "reverted"])
def test_pickled_model(best, name):
    stored = torch.load(ROOT / "tests/version-1/models.pt", weights_only=False)
    loaded, x = stored["models"][name], stored["input"]
    abnkit.ABN(4).double()(x)  # the reverted model has no kernel of its own to run
    for model in (pickle.loads(pickle.dumps(loaded)), loaded):
        assert type(model) is nn.Sequential
        torch.testing.assert_close(model(x), stored["outputs"][name], rtol=1e-9, atol=1e-9)
        assert len([*model.buffers(), *model.parameters()]) == len(model.state_dict())
        skipped = {int(m.skipped_batches) for m in model.modules() if hasattr(m, "skipped_batches")}
        assert skipped == (set() if name == "reverted" else {1})
        for layer in (m for m in model.modules() if isinstance(m, abnkit.ABN)):
            assert layer.norm_proxy.layer is layer
            assert not isinstance(layer, abnkit.InPlaceABN) or layer.inplace
        model.train()(x).sum().backward()
        patterns = [site.pattern for site in abnkit.summary(model).sites]
        assert [p for p in patterns if p.startswith("norm")] == FUSED.get(name, [])


FUSED_IN_VERSION_2 = {
    "inplace and sync": ["norm + leaky_relu", "ABN (leaky_relu)"],
    "budget and exclude": ["norm + relu", "norm"],
    "attention": ["norm + relu"],
}


@pytest.mark.parametrize(
    "name",
    [*FUSED_IN_VERSION_2, "converted", "SyncBatchNorm", "CPU SyncBatchNorm", "graph module"],
)
def test_pickled_model_of_version_2(best, name):
    stored = torch.load(ROOT / "tests/version-2/models.pt", weights_only=False)
    loaded, x = stored["models"][name], stored["input"]
    for model in (pickle.loads(again := pickle.dumps(loaded)), loaded):
        torch.testing.assert_close(model(x), stored["outputs"][name], rtol=1e-9, atol=1e-9)
        norm = next(m for m in model.modules() if hasattr(m, "running_mean"))
        assert type(norm) is (nn.SyncBatchNorm if "Sync" in name else nn.BatchNorm2d)
        assert norm.skipped_batches == 1
        model.train()(x).sum().backward()
        report = abnkit.summary(model)
        expected = FUSED_IN_VERSION_2.get(name, ["norm + relu", "norm + silu"])
        assert [site.pattern for site in report.sites] == expected
        assert report.sites[0].sync == ("sync" in name.lower())
        assert report.sites[0].method == ("inplace" if "inplace" in name else "recompute")
        assert (
            (report.plan is not None)
            == (report.sites[-1].reason == "excluded")
            == ("budget" in name)
        )
    assert b"old_pickles" not in again


@pytest.mark.parametrize(
    ("module", "name"),
    [("networks", "ResNet"), ("stereo", "StereoTower"), ("voxel_network", "VoxelNetwork")],
)
def test_pickles_find_the_built_in_models(module, name):
    found = pickle.loads(f"cabnkit.lab.{module}\n{name}\n.".encode())
    assert issubclass(found, nn.Module) and found.__name__ == name


def _everything():
    converted = nn.Sequential(nn.SyncBatchNorm(4), nn.ReLU(), abnkit.InPlaceABN(4))
    abnkit.convert(converted, sync=True)(torch.randn(3, 4))
    return nn.ModuleList(
        [
            *(converted, abnkit.convert(build_model("resnet8")), abnkit.compat.InPlaceABNSync(2)),
            *(abnkit.revert(abnkit.ABN(2)), Policy("O2").prepare(abnkit.ABNSync(2))),
            abnkit.DataParallel(abnkit.ABN(2), ["cpu"]),
            abnkit.convert(nn.Sequential(nn.BatchNorm1d(2), nn.MultiheadAttention(2, 1))),
        ]
    )


def test_new_pickles_name_one_module():
    stored = pickle.dumps(model := _everything(), protocol=2)
    named = {text for op, text, _ in pickletools.genops(stored) if op.name == "GLOBAL"}
    assert {name for name in named if "abnkit" in name} == {"abnkit._pickles restore"}
    loaded = pickle.loads(stored)
    assert [*map(type, loaded.modules())] == [*map(type, model.modules())]
    assert all(_pickles._decoded((_pickles._MARK, key)) for key in _pickles.HOMES)


def test_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_pickles, "VERSION", _pickles.VERSION + 1)
        stored = pickle.dumps(abnkit.ABN(2))
    with pytest.raises(ValueError, match="by a later abnkit"):
        pickle.loads(stored)
