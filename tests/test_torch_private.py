"""Each of these fails when PyTorch changes a private function that we rely on."""

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

from abnkit import _torch_private as private
from tests.sync.stock_replicas import in_stock_threads


def seen_in_checkpoint(probe, reentrant):
    seen = []
    x = torch.ones(2, requires_grad=True)
    checkpoint(
        lambda x: (seen.append(probe()), x.sin())[1], x, use_reentrant=reentrant
    ).sum().backward()
    return seen


def test_in_backward():
    for reentrant in (True, False):
        assert seen_in_checkpoint(private.in_backward, reentrant) == [False, True]


def test_saved_tensor_hooks():
    assert private.saved_tensor_hooks() is None
    pack, unpack = seen_in_checkpoint(private.saved_tensor_hooks, False)[0]
    assert pack.__module__ == unpack.__module__ == "torch.utils.checkpoint"


def test_backward_id():
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private.backward_id()))
    for _ in range(2):
        x.sum().backward()
    assert -1 not in seen and seen[0] != seen[1]


class Recording(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def test_storage_of_and_wrappers():
    x, seen = torch.ones(2, 2, requires_grad=True), []
    with Recording() as mode:
        assert private.storage_of(x) is not None and not mode.seen
    assert private.storage_of(x.T) is x.untyped_storage() and not private.is_wrapper(x)
    assert private.storage_of(x.to_sparse()) is None
    torch.vmap(lambda row: seen.append(row) or row)(x)
    (y := x * 2).register_hook(seen.append)
    torch.autograd.grad(y, x, torch.ones(3, 2, 2), is_grads_batched=True)
    assert [(private.is_wrapper(t), private.storage_of(t)) for t in seen] == [(True, None)] * 2


def test_is_parameter():
    weight = torch.nn.Parameter(torch.ones(4))
    assert private.is_parameter(weight) and private.is_parameter(weight.split(2)[1].view(1, 2))
    assert not private.is_parameter(weight * 2)


def test_function_modes():
    with Recording() as outer, Recording() as inner:
        assert private.function_modes() == [outer, inner]
        assert private.count_function_modes() == 2
    assert private.function_modes() == []


def test_has_own_dispatch():
    plain = torch.ones(2).as_subclass(type("Tagged", (Tensor,), {}))
    assert not private.has_own_dispatch(plain)
    assert private.has_own_dispatch(FakeTensorMode().from_tensor(torch.ones(2)))


def test_buffers_of():
    norm = nn.BatchNorm1d(2)
    private.buffers_of(norm)["running_var"] = replaced = torch.ones(2)
    assert norm.running_var is replaced


def test_only_sets_device():
    with torch.device("meta"):
        assert private.only_sets_device(private.function_modes())
        with Recording():
            assert not private.only_sets_device(private.function_modes())


def test_is_ordinary_eager():
    seen = []

    def probe(x):
        seen.append(private.is_ordinary_eager())
        return x.sin()

    x = torch.ones((), requires_grad=True)
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            probe(x)
    assert seen == [True] * 3
    seen.clear()
    for context in (FakeTensorMode, torch.autograd.forward_ad.dual_level):
        with context():
            probe(torch.ones(()))
    torch.func.grad(probe)(x)
    torch.jit.trace(probe, x, check_trace=False)
    checkpoint(probe, x, use_reentrant=True).backward()
    assert seen == [False] * 6


def test_running_node():
    y, seen = torch.ones((), requires_grad=True).sin(), []
    y.grad_fn.register_prehook(lambda _: seen.append(private.running_node()))
    y.backward()
    assert seen == [y.grad_fn] and private.running_node() is None


def test_replace_module_call():
    before = private.replace_module_call(lambda module, x: "replaced")
    try:
        assert nn.Identity()(1) == "replaced"
    finally:
        private.replace_module_call(before)
    assert nn.Identity()(1) == 1


def test_in_custom_function():
    assert seen_in_checkpoint(private.in_custom_function, True)[0]
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not private.in_custom_function()


def test_in_function_transform():
    assert not private.in_function_transform()
    assert torch.vmap(lambda x: x * private.in_function_transform())(torch.ones(1)) == 1
    with torch.autograd.forward_ad.dual_level():
        assert private.in_function_transform()


def test_is_exporting():
    class Probe(nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    x = torch.zeros(1)
    assert torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0
    for strict in (True, False):
        assert torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1


def test_views_and_versions():
    x = torch.ones(2)
    assert private.is_view(x[:])
    assert not private.is_view(x)
    assert private.version(x) + 1 == private.version(x.add_(1))


def test_data_dependent_size():
    assert private.data_dependent_size(torch.ones(1, device="meta")) == 0
    with FakeTensorMode(shape_env=ShapeEnv()):
        assert isinstance(private.data_dependent_size(torch.ones(1)), torch.SymInt)


def test_never_compiled():
    probe = private.never_compiled(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(
        lambda x: (x + torch.compiler.is_compiling(), probe()), backend="eager"
    )
    assert compiled(torch.zeros(1)) == (1, False)


def test_in_data_parallel_thread():
    assert not private.in_data_parallel_thread()
    assert in_stock_threads([private.in_data_parallel_thread] * 2, [(), ()]) == [True, True]


def test_is_compiled():
    layer = nn.Linear(1, 1)
    assert private.is_compiled(torch.compile(layer))
    assert not private.is_compiled(layer)
    layer.compile()
    assert private.is_compiled(layer)


def test_replicas():
    norm = nn.BatchNorm1d(2, affine=False)
    model = nn.Sequential(nn.Linear(2, 2), norm, norm)
    tensors = {id(tensor): tensor + 1 for tensor in (*model.parameters(), *model.buffers())}
    replica = private.replica_of(model, tensors)
    assert all(map(private.is_replica, replica.modules()))
    assert not any(map(private.is_replica, model.modules()))
    assert replica[0].weight is tensors[id(model[0].weight)]
    assert replica[1].running_var is tensors[id(norm.running_var)]
    assert replica[1] is replica[2] and replica[1].weight is None


def test_is_managed_by_a_wrapper():
    """tests/sync/test_sharded.py covers FSDP's mark."""
    from torch.nn.parallel import distributed

    layer = nn.Linear(2, 2)
    assert not private.is_managed_by_a_wrapper(layer)
    distributed._setup_mixed_precision_params(distributed._MixedPrecision(torch.float16), layer)
    assert private.is_managed_by_a_wrapper(layer)
