"""Fails when PyTorch changes a private interface that abnkit/memory/_private.py uses."""

import importlib

import torch
from torch import nn

from abnkit.memory import _private as private


def test_fsdp_keeps_its_buffers_in_these_modules():
    collectives, param = map(importlib.import_module, sorted(private.FSDP_BUFFER_MODULES))
    assert collectives.foreach_reduce and param.alloc_storage


def test_budget_reaches_the_compiler_and_no_further(monkeypatch):
    from torch._functorch import config

    seen = []

    def inductor(graph, inputs):
        seen.append(config.activation_memory_budget)
        return graph

    assert callable(torch._dynamo.lookup_backend("inductor"))
    real = torch._dynamo.lookup_backend
    monkeypatch.setattr(
        torch._dynamo, "lookup_backend", lambda name: inductor if name == "inductor" else real(name)
    )
    for budget in (0.5, 0.25, 0.5):
        torch.compile(lambda x: x.sin(), backend=private.BudgetedInductor(budget))(torch.ones(2))
    assert (seen, config.activation_memory_budget) == ([0.5, 0.25], 1)


def test_has_compiled_parts():
    wrapped, in_place, method = (nn.Linear(2, 2) for _ in range(3))
    assert not private.has_compiled_parts(nn.Sequential(wrapped))
    in_place.compile()
    method.forward = torch.compile(method.forward)
    for part in (torch.compile(wrapped), in_place, method):
        assert private.has_compiled_parts(nn.Sequential(part))


def test_tensor_tables():
    norm = nn.BatchNorm1d(2)
    parameters, buffers, attributes = private.tensor_tables(norm)
    assert parameters["weight"] is norm.weight and buffers["running_var"] is norm.running_var
    assert attributes["eps"] == norm.eps


def test_node_numbers_and_the_running_node():
    x, seen = torch.ones(2, requires_grad=True), []
    hooks = (lambda t: seen.append(private.newest_node_number()) or t.detach(), lambda t: t)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        y = x.sin()
    y.register_hook(lambda _: seen.append(private.node_number(private.running_node())))
    y.sum().backward()
    assert seen == [private.node_number(y.grad_fn)] * 2
    assert private.running_node() is None


def test_call_kernel_shows_a_mode_the_inner_ops():
    library = torch.library.Library("memory_test", "DEF")
    library.define("outer(Tensor x) -> Tensor")
    library.impl("outer", torch.neg, "CPU")
    seen = []

    class Mode(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            if op.namespace == "aten":
                return op(*args)
            with self:
                return private.call_kernel(op, args[0].device, args, {})

    x = torch.ones(2)
    with Mode():
        torch.ops.memory_test.outer(x)
    assert seen == ["outer", "neg"]


def test_allocator_events():
    assert not private.profiler_is_running()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        assert private.profiler_is_running()
        address = torch.empty(25).data_ptr()
    assert [event[1:] for event in private.allocator_events(profile)] == [
        (address, 100, torch.device("cpu"), ("aten::empty",)),
        (address, -100, torch.device("cpu"), ()),
    ]


def test_tree_map():
    assert private.tree_map(str, {"a": [1, (2,)]}) == {"a": ["1", ("2",)]}


def test_what_can_be_computed_again():
    aten, x = torch.ops.aten, torch.ones(2)
    ops = [aten.add.Tensor, aten.add_.Tensor, aten.rand.default, aten.empty_like.default]
    assert list(map(private.is_repeatable, ops)) == [True, False, False, False]
    assert not private.was_modified(x)
    x[0] = 2
    assert private.was_modified(x)
