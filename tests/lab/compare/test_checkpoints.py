"""Checkpoints as training scripts write them."""

import argparse
import collections
import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.models import build_model


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(nn.BatchNorm2d(4), nn.Linear(4, 4)))


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def loaded(path, factory="network"):
    return build_model(f"{__name__}:{factory}", weights=path).state_dict()


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def other():
    return network().state_dict()


EXTRAS = {
    "best": np.float64(0.9),
    "history": np.arange(3),
    "args": argparse.Namespace(data=Path("images"), started=datetime.datetime(2020, 1, 1)),
    "losses": collections.defaultdict(list, train=[1.0]),
    "version": torch.__version__,
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}},
}
SAVED = {
    "with settings": lambda s: {"model": s, **EXTRAS},
    "any key": lambda s: {"checkpoint": {"G": s, "D": nn.Linear(2, 2).state_dict()}},
    "lightning": lambda s: {"state_dict": under("model.", s) | {"loss.weight": torch.ones(2)}},
    "compiled ddp": lambda s: under("_orig_mod.module.", s),
    "a compiled block": lambda s: {k.replace("1.", "1._orig_mod.", 1): v for k, v in s.items()},
    "beside its average": lambda s: {"state_dict_ema": other(), "state_dict": s},
    "averaged": lambda s: {"n_averaged": torch.tensor(3), **under("module.", s)},
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("zipped", [True, False])
def test_the_weights_are_found(tmp_path, how, zipped):
    state = other()
    torch.save(SAVED[how](state), tmp_path / "w.ckpt", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(loaded(tmp_path / "w.ckpt"), state, rtol=0, atol=0)


def test_one_of_several_sets_is_chosen_by_name(tmp_path):
    state = other()
    torch.save(
        {"state_dict": under("student.", other()) | under("teacher.", state)}, tmp_path / "w"
    )
    with pytest.raises(InputError, match=r"state_dict\.student, state_dict\.teacher\. Choose"):
        loaded(tmp_path / "w")
    with pytest.raises(InputError, match="under 'ema'"):
        loaded(tmp_path / "w#ema")
    torch.testing.assert_close(loaded(tmp_path / "w#teacher"), state)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (str(self.path),)


def touch(path):
    Path(path).touch()


@pytest.mark.parametrize("zipped", [True, False])
def test_no_object_is_built_and_the_refusal_names_it(tmp_path, zipped):
    content = {"model": other(), "hook": Touches(tmp_path / "ran")}
    torch.save(content, tmp_path / "w", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=f"holds {__name__}.touch, and"):
        loaded(tmp_path / "w")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: under("net.", dict(list(s.items())[1:])), 'Missing key.*"0.weight"'),
        (lambda s: s | {"head.bias": torch.ones(1)}, 'Unexpected key.*"head.bias"'),
        (lambda s: s | {"0.bias": torch.ones(9)}, "size mismatch for 0.bias"),
        (lambda s: {"epoch": 3}, "no tensors. Its keys are epoch"),
    ],
)
def test_the_keys_at_fault_are_named(tmp_path, change, message):
    torch.save(change(other()), tmp_path / "w")
    with pytest.raises(InputError, match=message):
        loaded(tmp_path / "w")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: good[:-30], "cut short"),
        (lambda good: b"", "is empty"),
        (lambda good: b"<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_failed_download(tmp_path, damage, message):
    torch.save(other(), tmp_path / "w")
    (tmp_path / "w").write_bytes(damage((tmp_path / "w").read_bytes()))
    with pytest.raises(InputError, match=message):
        loaded(tmp_path / "w")


def test_safetensors_with_tied_weights(tmp_path):
    model = tied()
    pytest.importorskip("safetensors.torch").save_model(model, tmp_path / "w.SafeTensors")
    torch.testing.assert_close(loaded(tmp_path / "w.SafeTensors", "tied"), model.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_that_lightning_wrote(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.backbone = network()

        def training_step(self, x):
            return self.backbone(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task(argparse.Namespace(data=tmp_path))
    trainer = lightning.Trainer(max_steps=1, default_root_dir=tmp_path, logger=False, devices=1)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(2, 3, 4, 4)))
    (path,) = tmp_path.rglob("*.ckpt")
    torch.testing.assert_close(loaded(path), task.backbone.state_dict())
