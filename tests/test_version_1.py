"""Models that commit 66e00a3 pickled. Never rewrite the file: a new format gets its own."""

import pickle

import pytest
import torch
from torch import nn

import abnkit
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
        skipped = {m.skipped_batches for m in model.modules() if hasattr(m, "skipped_batches")}
        assert skipped == (set() if name == "reverted" else {1})
        model.train()(x).sum().backward()
        patterns = [site.pattern for site in abnkit.summary(model).sites]
        assert [p for p in patterns if p.startswith("norm")] == FUSED.get(name, [])
