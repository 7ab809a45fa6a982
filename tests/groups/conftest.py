import contextlib

import pytest
import torch

from abnkit.ops import backends, groups
from tests.conftest import BEST, GPU, NATIVE, Counted, load_backend
from tests.emulation.card import emulated_card


def group_fixture(*names):
    """Runs a test on each backend, and checks afterwards that its group norm ops did the work."""

    @pytest.fixture(params=names)
    def fixture(request, monkeypatch):
        name, calls = request.param, []
        device = torch.device("cuda:0" if name == "cuda" else "cpu")
        if name != "cuda":
            real = emulated_card("emulated-streaming") if name == "emulated" else load_backend(name)
            monkeypatch.setitem(backends.chosen, device, real)

        spy = groups.GroupKernels(*(Counted(op, calls) for op in groups.FAMILY.on(device)))
        monkeypatch.setitem(groups.FAMILY.chosen, (device, name), spy)
        with device if name == "cuda" else contextlib.nullcontext():
            yield name
        assert calls, f"the {name} backend never ran"
        if name != "reference":
            assert {op.namespace for op in calls} == {f"abnkit_{name}"}

    return fixture


_LESSER = [pytest.param(name, marks=pytest.mark.exhaustive) for name in NATIVE if name != BEST]
backend = group_fixture(BEST, *_LESSER, "emulated", *GPU, "reference")
native = group_fixture(BEST, *_LESSER, "emulated", *GPU)
hardware = group_fixture(BEST, *_LESSER, *GPU, "reference")  # for tensors too large to emulate
best = group_fixture(BEST)
best_or_gpu = group_fixture(BEST, *GPU)
emulated = group_fixture("emulated")
