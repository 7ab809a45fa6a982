import pytest
import torch
from torch import nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.compare import compare
from abnkit.lab.workload import Workload


def linear():
    return nn.Linear(5, 3)


def batch():
    return {"input": torch.ones(6, 5)}


def loss(output):
    return output.square().sum()


def test_a_synthetic_step_draws_the_weights_and_then_a_batch_of_a_guessed_shape():
    step = Workload(f"{__name__}:linear", synthetic=True, seed=1, input_scale=3).stock
    torch.manual_seed(1)
    assert torch.equal(step.model.weight, linear().weight)
    assert torch.equal(step.inputs[0], torch.randn(32, 5) * 3)


def test_compare_takes_the_users_batch_and_loss():
    own = {"inputs": f"{__name__}:batch", "loss": f"{__name__}:loss"}
    workload = Workload(f"{__name__}:linear", **own)
    comparison = compare(workload, ["stock"], steps=1)
    assert workload.stock.loss is loss and "6 samples of 5" in comparison.description
    assert comparison.methods[0].failure is None and comparison.methods[0].gradient_error < 1e-5
    assert own.items() <= comparison.settings.items() and "input_scale" not in comparison.settings


def test_only_a_synthetic_workload_has_the_stereo_model():
    assert Workload("stereo", synthetic=True).batch_shape == (2, 1, 32, 64)
    with pytest.raises(InputError, match="unknown model 'stereo'"):
        Workload("stereo", shape=(1, 8, 8)).step("stock")
