"""`abnkit.recompute()`: the same gradients from fewer tensors."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit import ABN, ABNSync, DataParallel, InPlaceABN, recompute
from tests.oracle import ACTIVATIONS, DTYPES, LAYOUTS, assert_close, check_layer, randomise, sample
from tests.remat.networks import Census, Stage, rebuilt, stock_gradients
from tests.saved import bytes_held
from tests.sync.ranks import Ranks

SHAPE = (4, 6, 8, 8)
MOST_LINKS_HELD = 6  # as in kernels/engine/playback.h


def double_input(layout="planar"):
    return sample(SHAPE, torch.float64, layout).requires_grad_()


def assert_stock_gradients(stage, x, out, **options):
    grad = sample(SHAPE, torch.float64)
    truth = stock_gradients(stage, x, grad)
    for tensor in (x, *stage.parameters()):
        tensor.grad = None
    out.backward(grad, **options)
    for tensor, expected in zip((x, *stage.parameters()), truth, strict=True):
        assert_close(tensor.grad, expected, 1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_rebuilds_the_output_bit_for_bit(backend, layout, dtype):
    for number, activation in enumerate(ACTIVATIONS):
        layer = randomise(ABN(6, activation=activation)).train(number % 3 > 0)
        x, residual = (sample((3, 6, 5, 7), dtype, layout, mean=3) for _ in range(2))
        out, again = rebuilt(partial(layer, x, residual if number % 2 else None))
        assert again.stride() == out.stride() == x.stride() and torch.equal(again, out)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("training", [True, False])
def test_gradients_through_a_chain_twice(backend, layout, training):
    stage, x = Stage().double().train(training), double_input(layout)
    with recompute():
        out = stage(x)
    assert_stock_gradients(stage, x, out, retain_graph=True)
    assert_stock_gradients(stage, x, out)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("retain", [False, True])
def test_time_and_peak_on_36_blocks(best, bits, retain):
    stage, x = Stage(36), sample(SHAPE).requires_grad_()
    with Census(x.nbytes) as census:
        x.detach()  # so that it is counted from the start
        with recompute(bits):
            loss = stage(x).sum()
        held = census.alive
        loss.backward(retain_graph=retain)
        assert census.alive == (held if retain else 1) + 1  # x, and its gradient
    # An input for each block, unless packed, and the start of each chain. Stock holds 73.
    assert held == (0 if bits else 36) + 3
    assert census.ops.count("unpack" if bits else "rebuild") <= 36 + 18
    assert census.peak <= held + MOST_LINKS_HELD + 4


def test_views_of_the_output_are_rebuilt_too(best):
    layer, linear = ABN(6), nn.Linear(8, 3)
    x = sample(SHAPE)
    assert torch.equal(*rebuilt(lambda: layer(x).transpose(1, 2)[1:, ::2]))
    assert (
        bytes_held(nn.ModuleList([layer, linear]), lambda: run(lambda: linear(layer(x))))
        < 1.1 * x.nbytes
    )


def run(function, *inputs, bits=None):
    with recompute(bits):
        return function(*inputs)


def test_a_modified_output_is_saved_as_it_is(best):
    layer, x = ABN(6).double(), double_input()
    expected = torch.autograd.grad(layer(x).mul_(3).sin().sum(), x)[0]
    loss = run(lambda: layer(x).mul_(3).sin().sum())
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, save_on_cpu])
@pytest.mark.parametrize("victim", ["x", "residual", "weight"])
def test_a_source_that_is_modified_later_gives_forwards_gradients(best, victim, hooks):
    layer = randomise(ABN(6)).double()
    tensors = {"x": double_input(), "residual": double_input(), "weight": layer.weight}

    def forward():
        return layer(tensors["x"], tensors["residual"]).sin().sum()

    expected = torch.autograd.grad(forward(), list(tensors.values()))
    with hooks():
        loss = run(forward)
    with torch.no_grad():
        tensors[victim].add_(1)
    torch.testing.assert_close(torch.autograd.grad(loss, list(tensors.values())), expected)


def test_a_tensor_that_stock_ops_save_may_not_be_modified(best):
    other = sample(SHAPE)
    loss = run(lambda: (ABN(6)(sample(SHAPE)).sin() * other).sum())
    other.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_detached_output_outlives_the_optimizer_step(best):
    layer, head = ABN(6), nn.Conv2d(6, 1, 1)
    with recompute():
        out = layer(sample(SHAPE))
        loss = head(out.detach()).sum()
    layer.reset_parameters()
    loss.backward()
    assert_close(head.weight.grad.flatten(), out.sum((0, 2, 3)), 1e-5)


@pytest.mark.parametrize("bits", [None, 8])
def test_nothing_leaks(best_or_gpu, bits):
    stage, x = Stage(), sample(SHAPE)
    with Census(x.numel()) as census:
        run(stage, x + 1, bits=bits)
        assert census.alive == 0  # backward never ran
        out = run(stage.norms[0], x + 1, bits=bits)
        out.sum().backward()
        assert census.alive == 1  # an output that is kept holds nothing else
        del out
        inner = run(stage.norms[0], x + 1, bits=bits)
        loss = run(lambda: (inner.sin() + inner.cos() + inner.tan().detach()).sum(), bits=bits)
        held = census.alive
        torch.autograd.grad(loss, inner, retain_graph=True)
        assert census.alive == held  # backward stopped short of the layer


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_with_a_checkpoint(best_or_gpu, reentrant, inside):
    stage, x = Stage().double(), double_input()

    def forward():
        if inside:
            return checkpoint(run, stage, x, use_reentrant=reentrant)
        return run(lambda: checkpoint(stage, x, use_reentrant=reentrant))

    with Census(x.nbytes) as census:
        out = forward()
        assert census.alive <= 2  # x and the result
    assert_stock_gradients(stage, x, out)
    assert stage.norms[0].num_batches_tracked == 1


def test_a_checkpoint_whose_input_is_an_output(best):
    stage, x = Stage().double(), double_input()
    rest = Stage(0)
    rest.convs, rest.norms = stage.convs[1:], stage.norms[1:]
    with recompute():
        out = checkpoint(run, rest, stage.norms[0](stage.convs[0](x), x), use_reentrant=False)
    assert_stock_gradients(stage, x, out)


@pytest.mark.parametrize("bits", [None, 8])
def test_offloading_hooks_get_each_tensor_once_and_may_change_its_layout(best, bits):
    stage, x = Stage(), sample(SHAPE, layout="interleaved").requires_grad_()
    grad, offloaded = sample(SHAPE), []
    expected = torch.autograd.grad(run(stage, x, bits=bits), x, grad)[0]

    def offload(tensor):
        offloaded.append(tensor.shape == x.shape)
        return tensor.detach().contiguous().numpy().copy()

    with Census(x.numel()) as census, saved_tensors_hooks(offload, torch.from_numpy):
        out = run(stage, x, bits=bits)
        assert census.alive <= 2
    assert sum(offloaded) == 3 + 2  # each layer's input, and x for a convolution and a residual
    assert_close(torch.autograd.grad(out, x, grad)[0], expected, 1e-5)


@pytest.mark.parametrize("bits", [None, 8])
def test_save_on_cpu(best_or_gpu, bits):
    stage, x = Stage(), sample(SHAPE, layout="interleaved").requires_grad_()
    expected = torch.autograd.grad(run(stage, x, bits=bits).square().sum(), x)[0]
    # Its pack hook makes a pinned tensor on the default device, which the fixture may have changed.
    with torch.device("cpu"), save_on_cpu(pin_memory=True):
        loss = run(stage, x, bits=bits).square().sum()
    assert_close(torch.autograd.grad(loss, x)[0], expected, 1e-5)


def test_in_place_layer_takes_its_output_back_in_another_layout(backend):
    layer = randomise(InPlaceABN(6))
    layer.weight.data[1:3] = 0

    def call(x, _):
        with saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
            return layer(x.clone())

    check_layer(layer, sample(SHAPE, layout="interleaved"), call=call)


def test_double_backward(best):
    stage, x = Stage(2, 2, "silu").double(), sample((3, 2, 2, 2), torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: run(stage, x), [x])


def test_autocast(best):
    stage, x = Stage(), sample(SHAPE).requires_grad_()
    gradients, held = [], []
    for mode in (contextlib.nullcontext, recompute):

        def forward(mode=mode):
            with torch.autocast("cpu", torch.bfloat16), mode():
                return stage(x)

        gradients.append(torch.autograd.grad(forward().square().sum(), x)[0])
        held.append(bytes_held(stage, forward))
    assert torch.equal(*gradients)
    assert held[0] - held[1] == pytest.approx(3 * x.nbytes // 2, rel=0.1)  # and the tables


@pytest.mark.parametrize("inside", [False, True])
def test_replicas(best, inside):
    stage, x = Stage(kind=ABNSync).double(), double_input()
    outputs = []

    class Recomputing(nn.Sequential):
        def forward(self, x):
            return run(super().forward, x)

    def note(_, inputs, out):
        outputs.append(torch.multiprocessing.reductions.StorageWeakRef(out.untyped_storage()))

    stage.norms[1].register_forward_hook(note)
    if inside:
        out = DataParallel(Recomputing(stage), ["cpu"] * 2)(x)
    else:
        out = run(DataParallel(stage, ["cpu"] * 2), x)
    assert [output.expired() for output in outputs] == [True, True]
    assert_stock_gradients(stage, x, out)


def two_distributed_steps():
    stage, x = Stage(kind=ABNSync).double(), double_input()
    model = nn.parallel.DistributedDataParallel(stage)
    for _ in range(2):
        assert_stock_gradients(stage, x, run(model, x))


def test_distributed_data_parallel():
    with Ranks(1) as ranks:
        ranks.run(two_distributed_steps)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("inside", [False, True])
def test_compile_with_a_full_graph(best, inside, bits):
    stage, x = Stage(2).double(), double_input()
    function = (lambda x: run(stage, x, bits=bits)) if inside else stage
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_stock_gradients(stage, x, compiled(x) if inside else run(compiled, x, bits=bits))


def test_function_transforms_and_sparse_tensors_pass_through(best):
    layer, x = ABN(6, track_running_stats=False), sample((5, 6)).requires_grad_()
    expected = torch.autograd.grad(layer(x).sin().sum(), x)[0]
    assert_close(torch.func.grad(lambda x: run(layer, x).sin().sum())(x), expected, 1e-5)
    sparse = torch.eye(5).to_sparse().requires_grad_()
    loss = run(lambda: torch.sparse.mm(sparse, layer(x)).sin().sum())
    assert_close(torch.autograd.grad(loss, x)[0], expected, 1e-5)


@pytest.mark.parametrize("bits", [4, 16, "8", 8.0, True, 0])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="bits must be None"):
        abnkit.recompute(bits)
