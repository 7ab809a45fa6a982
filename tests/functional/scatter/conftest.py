import contextlib
from importlib.util import find_spec

import pytest
import torch

from abnkit.ops import backends, scatter
from tests.conftest import BEST, GPU, NATIVE, load_backend
from tests.emulation.card import emulated_card

# The GPU command runs where there is little but torch and pytest.
collect_ignore = [] if find_spec("hypothesis") else ["test_properties.py"]


def backend_named(name):
    return emulated_card("emulated-streaming") if name == "emulated" else load_backend(name)


def scatter_fixture(*names):
    """Runs a test on each backend, and checks afterwards that its scatter ops did the work."""

    @pytest.fixture(params=names)
    def fixture(request, monkeypatch):
        name, calls = request.param, []
        device = torch.device("cuda:0" if name == "cuda" else "cpu")
        if name != "cuda":
            monkeypatch.setitem(backends.chosen, device, backend_named(name))

        def counted(op):
            def run(*arguments):
                calls.append(op)
                return op(*arguments)

            return run

        spy = scatter.ScatterKernels(*map(counted, scatter.kernels_on(device)))
        monkeypatch.setitem(scatter._chosen, (device, name), spy)
        with device if name == "cuda" else contextlib.nullcontext():
            yield name
        assert calls, f"the {name} backend never ran"
        if name != "reference":
            assert {op.namespace for op in calls} == {f"abnkit_{name}"}

    return fixture


backend = scatter_fixture(*NATIVE, "emulated", *GPU, "reference")
native = scatter_fixture(*NATIVE, "emulated", *GPU)
hardware = scatter_fixture(*NATIVE, *GPU, "reference")  # for tensors too large to emulate
best = scatter_fixture(BEST)
best_or_gpu = scatter_fixture(BEST, *GPU)
emulated = scatter_fixture("emulated")
gpu = scatter_fixture(pytest.param("cuda", marks=pytest.mark.gpu))
