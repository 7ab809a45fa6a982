"""A GPU's kernels are compared with the reference before they are used."""

import dataclasses

import pytest
import torch

from abnkit.jit.errors import BuildError
from abnkit.ops import backends

CPU = torch.device("cpu")


def test_right_kernels_pass(emulated):
    assert backends.checked_on(CPU, backends.chosen[CPU]) is backends.chosen[CPU]


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_bad_kernels_give_way_to_the_reference(best, monkeypatch, fault):
    good = backends.chosen[CPU]

    def backward(grad, *rest):
        if fault == "raises":
            raise RuntimeError("no kernel image is available")
        return good.kernels.backward(grad * 1.01, *rest)

    bad = dataclasses.replace(good, kernels=good.kernels._replace(backward=backward))
    details = (
        "grad_x of contiguous torch.float32 .* is off by" if fault == "wrong" else "no kernel image"
    )
    monkeypatch.setenv("ABNKIT_BACKEND", "auto")
    with pytest.warns(UserWarning, match=details):
        assert backends.checked_on(CPU, bad).name == "reference"
    monkeypatch.setenv("ABNKIT_BACKEND", "native")
    with pytest.raises(BuildError, match=details):
        backends.checked_on(CPU, bad)
