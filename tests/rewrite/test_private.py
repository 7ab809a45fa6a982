"""Fails when PyTorch changes what abnkit/rewrite/_private.py relies on."""

import inspect

import pytest
import torch
from torch import nn

from abnkit.remat._private import compiler_is_loaded
from abnkit.rewrite import _private as private

HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("kind", HOOKS)
def test_every_kind_of_hook_is_noticed(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    layer = nn.ReLU()
    everywhere = getattr(nn.modules.module, f"register_module_{kind}")
    for register in (getattr(layer, f"register_{kind}"), everywhere):
        with register(lambda *_: None):
            assert private.is_observed(layer)
        assert not private.is_observed(layer)


def test_wrapped_calls_are_noticed():
    class Called(nn.ReLU):
        def __call__(self, x):
            return x

    (compiled := nn.ReLU()).compile(backend="eager")
    assert private.is_observed(Called()) and private.is_observed(compiled)
    assert compiler_is_loaded()


@pytest.mark.parametrize("hooked", [False, True])
def test_module_that_calls(hooked):
    layer = nn.Identity()
    layer.forward = lambda: private.module_that_calls()
    if hooked:
        layer.register_forward_pre_hook(lambda *_: None)
    assert layer() is layer and layer.forward() is None


def test_replicas_are_made_by_the_instance():
    layer = nn.Identity()
    assert getattr(layer, private.REPLICATE)()._is_replica
    assert f"module.{private.REPLICATE}()" in inspect.getsource(nn.parallel.replicate)


def test_suggested_format():
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert private.suggested_format(x[:, :, ::2]) == torch.channels_last


def test_tables():
    norm = nn.BatchNorm1d(2)
    assert private.children_of(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
