"""Fails when PyTorch changes a private interface that the precision package uses."""

import sys
import traceback

import torch
from torch import nn

from abnkit.precision import _private as private


class Log(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        facts = (private.next_node_number(), private.current_node(), private.RUN_BACKWARD in codes)
        self.calls.append((private.schema_of(op).name, *facts, private.current_backward_pass()))
        return op(*args, **(kwargs or {}))


def test_a_node_is_numbered_before_its_op_and_known_in_backward():
    x, seed = torch.ones(1, requires_grad=True), torch.ones(1)
    with Log() as log:
        y = x.exp()
        with private.unobserved():
            seed.sin()
        y.backward(seed)
    calls = {name: facts for name, *facts in log.calls}
    assert calls["aten::exp"] == [private.node_number(y.grad_fn) + 1, None, False, -1]
    _, node, in_engine, backward_pass = calls["aten::mul"]
    assert node is y.grad_fn and in_engine and backward_pass >= 0
    assert "aten::sin" not in calls


def test_the_base_of_the_batch_norms():
    for kind in (nn.BatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.LazyBatchNorm1d):
        assert issubclass(kind, private.BatchNormBase)


def test_tree_map():
    assert private.tree_map(abs, ([-1], {"a": -2})) == ([1], {"a": 2})


def test_tensors_without_memory():
    seen = []
    torch.vmap(lambda x: seen.append(private.has_memory(x)) or x)(torch.ones(2))
    assert seen == [False] and not private.has_memory(torch._efficientzerotensor(2))
    assert private.has_memory(torch.ones(2))


def test_the_module_inside_a_compiled_one():
    inner = nn.Linear(1, 1)
    assert private.compiled_original(torch.compile(inner, backend="eager")) is inner
    assert private.compiled_original(inner) is None


def test_below_autocast():
    with torch.autocast("cpu"), private.below_cpu_autocast():
        assert torch.eye(1).mm(torch.eye(1)).dtype == torch.float32


def test_tables_copies_and_norms():
    norm = nn.BatchNorm1d(2)
    weights, buffers = private.tensor_tables(norm)
    assert weights["bias"] is norm.bias and buffers["running_var"] is norm.running_var
    assert private.flattened([torch.eye(2), torch.tensor(5.0)]).tolist() == [1, 0, 0, 1, 5]
    assert private.flattened([norm.running_var]).data_ptr() != norm.running_var.data_ptr()
    assert private.norms_of([torch.full((4,), 60_000.0).half()])[0] == 120_000


def test_a_background_mode_leaves_a_later_mode_on():
    class Passing(private.BackgroundMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, mode = [], Passing()
    mode.start()
    with Log() as log:
        torch.ones(1)
        assert mode.stop() and not mode.stop()
        torch.ones(1)
    assert (len(seen), len(log.calls)) == (1, 2)


def test_the_arguments_of_a_running_call():
    class Asking(nn.Module):
        def forward(self, x, gain):
            return private.call_in_progress(self)

    assert Asking()(1, gain=2) == ((1,), {"gain": 2})
