import contextlib
import dataclasses
import gc
from functools import cache
from importlib.util import find_spec

import pytest
import torch

import abnkit
from abnkit.jit.spec import best_instruction_set, cpu_spec
from abnkit.ops import backends
from tests.emulation.card import CARDS, emulated_card
from tests.tiers import BACKEND_FIXTURES, sort_into_tiers

# The GPU command runs where there is little but torch and pytest.
collect_ignore = [] if find_spec("hypothesis") else ["nn/test_properties.py"]

BEST = best_instruction_set()
NATIVE = {"avx512": ["avx512", "avx2", "generic"], "avx2": ["avx2", "generic"]}.get(BEST, [BEST])
GPU = [pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.device_count() else []


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    sort_into_tiers(items, BEST, variants={*NATIVE[1:], "emulated-streaming"})
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # later collections then skip torch's modules, which is most of their work


@cache
def load_backend(name):
    if name == "reference":
        return backends.reference_backend("under test")
    return backends.native_backend(name, cpu_spec(name), "under test")


def _backend_and_device(name):
    if name == "cuda":
        assert abnkit.backend("cuda:0") == "cuda"
        return backends.chosen[torch.device("cuda:0")], torch.device("cuda:0")
    if name == "reference-as-on-a-gpu":
        return dataclasses.replace(load_backend("reference"), asynchronous=True), torch.device(
            "cpu"
        )
    return emulated_card(name) if name in CARDS else load_backend(name), torch.device("cpu")


class Counted:
    """Records the calls of an op. The engine asks for its namespace, and then calls it itself."""

    def __init__(self, op, calls):
        self.op, self.calls = op, calls

    def __call__(self, *arguments):
        self.calls.append(self.op)
        return self.op(*arguments)

    @property
    def namespace(self):
        name = self.op.namespace
        self.calls.append(self.op)
        return name


def use_backend(name, monkeypatch):
    """Runs one test on a backend and its device, and checks afterwards that it did the work."""
    (real, device), calls = _backend_and_device(name), []

    def node(*arguments):
        calls.append(real.kernels.forward)
        out, slots = results = real.node(*arguments)
        if out is None:
            calls.pop()
        elif out.grad_fn is not None:  # Python cannot ask a C++ node what it saved
            out.grad_fn.metadata.update(slots=slots, capacity=arguments[14])
        return results

    kernels = backends.Kernels(*(Counted(op, calls) for op in real.kernels))
    spy = dataclasses.replace(real, kernels=kernels, node=real.node and node)
    monkeypatch.setitem(backends.chosen, device, spy)
    with device if device.type == "cuda" else contextlib.nullcontext():
        yield name
    assert calls, f"the {name} backend never ran"
    if real.name != "reference":
        assert {op.namespace for op in calls} == {f"abnkit_{real.name}"}


def backend_fixture(*names):
    @pytest.fixture(params=names)
    def fixture(request, monkeypatch):
        assert request.fixturename in BACKEND_FIXTURES, "list this fixture in tests/tiers.py"
        yield from use_backend(request.param, monkeypatch)

    return fixture


def family_fixture(family, *names):
    """Runs a test on each backend, and checks afterwards that the family's ops did the work."""

    @pytest.fixture(params=names)
    def fixture(request, monkeypatch):
        name, calls = request.param, []
        real, device = _backend_and_device("emulated-streaming" if name == "emulated" else name)
        monkeypatch.setitem(backends.chosen, device, real)
        spy = family.make(*(Counted(op, calls) for op in family.on(device)))
        monkeypatch.setitem(family.chosen, (device, name), spy)
        with device if name == "cuda" else contextlib.nullcontext():
            yield name
        assert calls, f"the {name} backend never ran"
        if name != "reference":
            assert {op.namespace for op in calls} == {f"abnkit_{name}"}

    return fixture


backend = backend_fixture(*NATIVE, *CARDS, *GPU, "reference")
native = backend_fixture(*NATIVE, *CARDS, *GPU)
best = backend_fixture(BEST)
best_or_gpu = backend_fixture(BEST, *GPU)
emulated = backend_fixture(*CARDS)
asynchronous = backend_fixture(*CARDS, *GPU, "reference-as-on-a-gpu")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
