"""torch.compile, torch.export and function transforms."""

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch.utils.checkpoint import checkpoint

from abnkit import ABN
from tests.oracle import Oracle, OverwritingABN, assert_close, check_layer, randomise, sample
from tests.saved import bytes_held

both = pytest.mark.parametrize("kind", [ABN, OverwritingABN])
SHAPE = (4, 6, 5, 5)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    # The compiler's caches are keyed by graph, and would hide a change in our fake ops.
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def with_a_kept_channel(kind):
    layer = randomise(kind(6))
    layer.weight.data[2] = 0
    return layer


@both
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float32, "planar"), (torch.bfloat16, "interleaved")]
)
def test_full_graph(best_or_gpu, kind, dtype, layout):
    layer = with_a_kept_channel(kind)
    compiled = torch.compile(lambda x, r: layer(x.clone(), r), fullgraph=True)
    for training in (True, True, False):
        x, residual = (sample(SHAPE, dtype, layout) for _ in range(2))
        check_layer(layer.train(training), x, residual, call=compiled)
        layer.weight.data[4] = 0  # one more kept channel in the same graph
    assert layer.num_batches_tracked == 2


@both
def test_graph_break_before_the_layer(best_or_gpu, kind):
    layer = with_a_kept_channel(kind)

    @torch.compile
    def broken(x, residual):
        x = x.clone()
        torch._dynamo.graph_break()
        return layer(x, residual)

    check_layer(layer, sample(SHAPE), call=broken)


def test_dynamic_shapes(best):
    first, second = with_a_kept_channel(OverwritingABN), with_a_kept_channel(OverwritingABN)
    compiled = torch.compile(
        lambda x, r: (first(x.clone()), second(x.clone()))[1], fullgraph=True, dynamic=True
    )
    for shape in (SHAPE, (3, 6, 9, 4)):
        check_layer(second, sample(shape), call=compiled)


def test_compiled_layer_still_saves_only_its_output(best):
    layer, x = OverwritingABN(6), sample((8, 6, 20, 20)).requires_grad_()
    compiled = torch.compile(lambda x: layer(x + 1).square().sum())
    assert bytes_held(layer, lambda: compiled(x)) < 1.05 * x.nbytes


@pytest.mark.parametrize("inside", [True, False])
def test_compiled_and_checkpointed_updates_once(best, inside):
    layer = with_a_kept_channel(OverwritingABN)
    inner = layer if inside else torch.compile(layer, backend="aot_eager")

    def call(x, residual):
        return checkpoint(inner, x.clone(), use_reentrant=False)

    check_layer(layer, sample(SHAPE), call=torch.compile(call, fullgraph=True) if inside else call)
    assert layer.num_batches_tracked == 1


@both
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("strict", [True, False])
def test_export(kind, training, strict):
    layer = with_a_kept_channel(kind).train(training)
    x, residual = sample(SHAPE), sample(SHAPE)
    batch = {0: torch.export.Dim("batch", min=2)}
    program = torch.export.export(
        layer, (x, residual), dynamic_shapes=(batch, batch), strict=strict
    )
    assert "abnkit" not in program.graph_module.code

    x, residual = sample((7, *SHAPE[1:])).requires_grad_(), sample((7, *SHAPE[1:]))
    oracle, module = Oracle(layer, x, residual), program.module()
    out = module(x, residual)
    grad = oracle.cotangent(out)
    out.backward(grad)
    assert_close(out, oracle.out, 1e-5)
    assert_close(x.grad, oracle.gradients(grad)["x"], 1e-4)
    assert_close(module.running_var, oracle.var, 1e-5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace():
    layer, x = randomise(OverwritingABN(6)).eval(), sample(SHAPE)
    traced = torch.jit.trace(nn.Sequential(layer), sample(SHAPE))
    assert_close(traced(x), Oracle(layer, x).out, 1e-5)


@both
def test_function_transforms(kind):
    layer, x = randomise(kind(6)).eval(), sample(SHAPE)
    oracle = Oracle(layer, x)
    grad = oracle.cotangent(x)
    truth = oracle.gradients(grad)["x"]
    per_sample = torch.func.vmap(torch.func.grad(lambda x, g: (layer(x[None]) * g).sum()))
    assert_close(per_sample(x, grad), truth, 1e-4)
    # In eval the Jacobian is diagonal, so it is its own transpose.
    with torch.autograd.forward_ad.dual_level():
        out = layer(torch.autograd.forward_ad.make_dual(x, grad))
        assert_close(torch.autograd.forward_ad.unpack_dual(out).tangent, truth, 1e-4)
