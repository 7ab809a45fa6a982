"""The layers with bad input, and with the rest of PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit import GroupNormAct, InstanceNormAct
from abnkit.jit.errors import BuildError
from abnkit.ops import groups
from tests.groups.oracle import check_layer, randomised, stock
from tests.oracle import LAYOUTS, assert_close, sample

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GroupNormAct(32, 48), "48 channels do not divide into 32 groups.*such as 16"),
        (lambda: GroupNormAct(0, 4), "num_groups must be a positive integer"),
        (lambda: GroupNormAct(2, 4.0), "num_channels must be a positive integer"),
        (lambda: InstanceNormAct(-1), "num_features must be a positive integer"),
        (lambda: GroupNormAct(2, 4, eps=-1), "eps must be finite and not negative"),
        (lambda: InstanceNormAct(4, activation="swish"), "unknown activation 'swish'"),
        (lambda: InstanceNormAct(4, activation_param=-1), "activation_param must be"),
        (lambda: GroupNormAct(2, 4, dtype=torch.int32), "dtype must be one of"),
        (lambda: GroupNormAct(2, 4)(torch.ones(2, 6, 3)), r"expected .*\(N, 4, \.\.\.\)"),
        (lambda: InstanceNormAct(4)(torch.ones(4, 3, 3)), r"expected .*\(N, 4, \.\.\.\)"),
        (lambda: GroupNormAct(2, 4)(torch.ones(2, 4, 3).long()), "must be float16"),
        (lambda: GroupNormAct(2, 4)(torch.ones(2, 4, 3), torch.ones(2, 4)), "residual has shape"),
        (lambda: GroupNormAct(4, 4)(torch.ones(8, 4)), "one value to normalise"),
        (lambda: InstanceNormAct(4)(torch.ones(8, 4, 1, 1)), r"InstanceNormAct\(4\).*one value"),
        (lambda: abnkit.functional.group_norm_act(torch.ones(2, 4, 3), 3), "do not divide"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_ops_refuse_tables_that_do_not_fit(native):
    x = sample((3, 4, 5))
    kernels = groups.group_kernels_for(x)
    _, statistics, affine = kernels.forward(x, None, None, None, None, 2, 1e-5, 0, 1.0, False)
    for tables in ((statistics[:, :2].contiguous(), affine), (statistics, affine[:1])):
        with pytest.raises(RuntimeError, match="abnkit: "):
            kernels.rebuild(x, None, *tables, 0, 1.0)


@pytest.mark.parametrize("changed", ["x", "residual", "weight"])
@pytest.mark.parametrize("hooks", [False, True])
def test_a_modified_operand_is_an_error(best, changed, hooks):
    layer = GroupNormAct(2, 4)
    x, residual = (sample((2, 4, 3)).requires_grad_().clone() for _ in range(2))
    with (
        torch.autograd.graph.save_on_cpu() if hooks and changed != "weight" else torch.enable_grad()
    ):
        out = layer(x, residual)
    with torch.no_grad():
        {"x": x, "residual": residual, "weight": layer.weight}[changed].add_(1)
    with pytest.raises(RuntimeError, match=r"GroupNormAct\(4\) needs its input"):
        out.sum().backward()


def test_its_output_may_be_modified_and_settings_changed(best):
    layer = randomised(GroupNormAct(2, 4))
    layer.activation, layer.activation_param, layer.num_groups = "elu", 0.5, 1
    check_layer(layer, sample((2, 4, 5)), call=lambda x: layer(x).add_(0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "offloaded", "recompute"])
def test_with_other_ways_to_save_memory(best_or_gpu, how, layout):
    layer, conv = randomised(GroupNormAct(2, 4)), nn.Conv2d(4, 4, 1)
    x = sample((2, 4, 5, 5), layout=layout).requires_grad_()

    def gradients(run):
        tensors = [x, *layer.parameters(), conv.weight]
        for tensor in tensors:
            tensor.grad = None
        run(lambda x: conv(layer(x, x * 2))).square().sum().backward()
        return [tensor.grad for tensor in tensors]

    def run(block):
        if how.endswith("reentrant"):
            return checkpoint(block, x, use_reentrant=how == "reentrant")
        with abnkit.recompute() if how == "recompute" else torch.autograd.graph.save_on_cpu():
            return block(x)

    for value, truth in zip(gradients(run), gradients(lambda block: block(x)), strict=True):
        assert_close(value, truth, 1e-6)


def test_under_recompute_nothing_holds_its_output(best):
    layer, conv = InstanceNormAct(4), nn.Conv2d(4, 4, 1)
    with abnkit.recompute():
        out = layer(sample((2, 4, 5, 5)).requires_grad_())
        loss, storage = (
            conv(out).sum(),
            torch.multiprocessing.reductions.StorageWeakRef(out.untyped_storage()),
        )
        del out
    assert storage.expired()
    loss.backward()


def test_double_backward_and_batched_gradients(best):
    layer = randomised(GroupNormAct(2, 4, dtype=torch.float64))
    x, residual = (sample((2, 4, 3), torch.float64).requires_grad_() for _ in range(2))

    def call(x, residual, weight, bias):
        return abnkit.functional.group_norm_act(x, 2, weight, bias, residual=residual)

    inputs = x, residual, layer.weight, layer.bias
    assert torch.autograd.gradcheck(
        call, inputs, check_batched_grad=True, check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
    plain, graphed = (
        torch.autograd.grad(call(*inputs).sum(), inputs, create_graph=g) for g in (False, True)
    )
    for value, truth in zip(graphed, plain, strict=True):
        assert_close(value, truth, 1e-12)


def test_per_sample_gradients():
    layer, x = randomised(GroupNormAct(2, 4)), sample((3, 4, 5))
    found = torch.func.vmap(torch.func.grad(lambda one: layer(one[None]).square().sum()))(x)
    out, _ = stock(layer, x.requires_grad_(), None, layer.weight, layer.bias)
    assert_close(found, torch.autograd.grad(out.square().sum(), x)[0], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compiled_as_one_graph_at_any_size(best_or_gpu, layout):
    torch.compiler.reset()
    layer = randomised(GroupNormAct(2, 4))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((2, 4, 5, 6), (3, 4, 7, 5)):
        check_layer(layer, sample(shape, layout=layout), sample(shape), call=compiled)


@pytest.mark.slow
def test_exported_with_no_op_of_ours():
    layer, x = randomised(InstanceNormAct(4, affine=True)), sample((2, 4, 5, 5))
    program = torch.export.export(layer, (x,))
    assert "abnkit" not in str([node.target for node in program.graph.nodes])
    assert_close(program.module()(x), layer(x), 1e-5)


@pytest.mark.slow
def test_the_ops_say_what_they_do():
    x, weight = sample((2, 4, 3, 2), layout="interleaved"), torch.rand(4)
    ops, checks = torch.ops.abnkit, ("test_schema", "test_faketensor")
    forward = x, x + 1, weight, weight, weight, 2, 1e-5, 1, 1.0, True
    rebuild = x, x + 1, *ops.group_forward(*forward)[1:], 1, 1.0
    backward = x * 2, *rebuild[:4], None, 1, 1.0, True, [True] * 2, *[torch.float32] * 3
    pack = *rebuild[:3], rebuild[3][:2], 1, 1.0
    _, codes, scales = ops.group_pack(*pack)
    coded = x * 2, codes, None, *pack[2:4], scales, *backward[6:-1], None
    calls = {"forward": forward, "rebuild": rebuild, "backward": backward, "pack": pack}
    for name, arguments in [*calls.items(), ("backward", coded)]:
        torch.library.opcheck(getattr(ops, f"group_{name}").default, arguments, test_utils=checks)


def test_copies_modes_and_the_meta_device(best):
    layer, x = randomised(GroupNormAct(2, 4, activation="gelu")), sample((2, 4, 5))
    assert repr(layer) == "GroupNormAct(2, 4, eps=1e-05, affine=True, activation='gelu')"
    assert b"group_layers" not in pickle.dumps(layer)
    for other in (copy.deepcopy(layer).eval(), pickle.loads(pickle.dumps(layer))):
        with torch.inference_mode():
            assert torch.equal(other(x), layer(x))
    on_meta = GroupNormAct(2, 4, device="meta")
    on_meta(x.to("meta")).sum().backward()
    assert on_meta.weight.grad.shape == (4,)


def test_right_kernels_pass_their_first_use(emulated):
    kernels = groups.FAMILY.on(CPU)
    assert groups.FAMILY.checked_on(CPU, kernels) is kernels


def test_bad_kernels_give_way_to_the_reference(best, monkeypatch):
    good = groups.FAMILY.on(CPU)
    bad = good._replace(backward=lambda grad, *rest: good.backward(grad * 1.01, *rest))
    monkeypatch.setenv("ABNKIT_BACKEND", "auto")
    with pytest.warns(UserWarning, match="grad_x of silu on contiguous torch.float32 .* is off by"):
        assert groups.FAMILY.checked_on(CPU, bad) is not bad
    monkeypatch.setenv("ABNKIT_BACKEND", "native")
    with pytest.raises(BuildError, match="group norm kernels failed"):
        groups.FAMILY.checked_on(CPU, bad)
