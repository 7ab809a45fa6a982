"""Ranks on gloo against one process on the joined batch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from abnkit import ABNSync, InPlaceABNSync
from tests.oracle import (
    DTYPES,
    HALVES,
    LAYOUTS,
    Oracle,
    OverwritingABNSync,
    assert_close,
    error,
    randomise,
    sample,
)
from tests.sync.joined import (
    assert_same_on_all_ranks,
    check_joined,
    collectives,
    joined_batch,
    share,
)
from tests.sync.ranks import Ranks, device

both = pytest.mark.parametrize("kind", [ABNSync, OverwritingABNSync])


def with_options(kind, options):
    joined_batch(kind, (3, 2), (5, 4, 3), **options)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(3, 3), (1, 6), (0, 4), (4, 0)])
def test_two_ranks(two, kind, dtype, layout, sizes):
    two.run(joined_batch, kind, sizes, (5, 4, 7), dtype, layout)


def test_one_rank():
    with Ranks(1) as one:
        for kind in (ABNSync, InPlaceABNSync, OverwritingABNSync):
            one.run(joined_batch, kind, (4,), (5, 4, 7))


@both
@pytest.mark.parametrize("dtype", DTYPES)
def test_eight_ranks_with_different_numbers_of_points(eight, kind, dtype):
    eight.run(joined_batch, kind, (700, 1, 33, 0, 2049, 5, 128, 64), (19,), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_value_a_channel_on_each_of_eight_ranks(eight, dtype):
    eight.run(joined_batch, InPlaceABNSync, (1,) * 8, (32, 1, 1), dtype)


def one_value_each(dtype):
    # Two values normalise to -1 and 1 whatever they are; only a large eps leaves a gradient.
    joined_batch(InPlaceABNSync, (1, 1), (32, 1, 1), dtype, eps=1.0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_value_a_channel_on_each_of_two_ranks(two, dtype):
    two.run(one_value_each, dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_40000_values_on_each_rank(two, dtype):
    two.run(joined_batch, InPlaceABNSync, (1, 1), (3, 200, 200), dtype, "planar", 3.0)


def test_more_channels_than_the_padding(two):
    two.run(joined_batch, InPlaceABNSync, (9, 8), (2051,))


@both
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "elu"},
        {"activation": "identity", "affine": False},
        {"track_running_stats": False},
        {"momentum": 0.7, "eps": 0.1, "activation_param": 0.2},
    ],
    ids=str,
)
def test_options(two, kind, options):
    two.run(with_options, kind, options)


def test_activation_without_an_inverse(two):
    two.run(with_options, ABNSync, {"activation": "silu"})


def large_mean(dtype):
    size = dist.get_world_size()
    layer, x = InPlaceABNSync(4, momentum=1.0).to(dtype), sample((size * 50, 4), dtype, mean=1e4)
    # Float64 itself resolves 2e-12 here, so the oracle gets the input less its exact offset.
    oracle = Oracle(layer, x.double() - 1e4)
    out = layer(share(x, [50] * size).clone())
    return error(layer.running_var, oracle.var), error(out, share(oracle.out, [50] * size))


@pytest.mark.parametrize(
    ("dtype", "limits"), [(torch.float32, (1e-6, 1e-5)), (torch.float64, (1e-12, 1e-11))]
)
def test_mean_of_10000(eight, dtype, limits):
    for variance_error, output_error in eight.run(large_mean, dtype):
        assert variance_error < limits[0] and output_error < limits[1]


def constant_channels():
    layer = InPlaceABNSync(64, eps=1e-12)
    x = (torch.rand(64) * 1e4).expand(10, 64)
    assert layer(share(x, (3, 7)).clone()).isfinite().all()
    assert layer.skipped_batches == 0


def test_rounding_never_makes_a_variance_negative(two):
    two.run(constant_channels)


def cumulative_average():
    layer, stock = InPlaceABNSync(3, momentum=None), torch.nn.BatchNorm1d(3, momentum=None).double()
    for step, sizes in enumerate([(4, 0), (0, 0), (2, 5)]):
        x = sample((sum(sizes), 3), mean=step)
        layer(share(x, sizes).clone())
        if len(x):
            stock(x.double())
    for name, truth in stock.named_buffers():
        assert_close(layer.get_buffer(name), truth, 1e-6, name)


def test_cumulative_average(two):
    two.run(cumulative_average)


def all_empty(kind):
    layer = randomise(kind(3))
    before = [buffer.clone() for buffer in layer.buffers()]
    x = torch.empty(0, 3, 4, requires_grad=True)
    layer(x.clone()).sum().backward()
    assert x.grad.shape == x.shape
    assert not layer.weight.grad.any() and not layer.bias.grad.any()
    assert all(map(torch.equal, layer.buffers(), before))


@both
def test_every_rank_empty(two, kind):
    two.run(all_empty, kind)


def non_finite(value, dtype):
    layer, x = randomise(InPlaceABNSync(3)).to(device(), dtype), sample((8, 3, 5), dtype)
    before, oracle = layer.running_var.clone(), Oracle(layer, x)
    poisoned = x.clone()
    poisoned[7, 1, 2] = value
    out = layer(share(poisoned, (4, 4)).to(device(), copy=True))
    assert not out[:, 1].isfinite().any() and out[:, ::2].isfinite().all()
    assert layer.skipped_batches == 1 and layer.running_var[1] == before[1]
    assert_close(layer.running_var[::2], oracle.var[::2], 1e-5)
    assert_same_on_all_ranks(*layer.buffers())
    out.sum().backward()
    assert not layer.weight.grad[1].isfinite()  # a loss scaler on any rank sees it
    check_joined(layer, x, (4, 4))


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_non_finite_value_on_one_rank_is_skipped_on_all(two, value, dtype):
    two.run(non_finite, value, dtype)


def local_parameter_gradients():
    layer, x = ABNSync(3, activation="identity"), sample((7, 3))
    grad = share(sample((7, 3)), (2, 5))
    out = layer(share(x, (2, 5)))
    out.backward(grad)
    assert_close(layer.bias.grad, grad.sum(0), 1e-5)
    assert_close(layer.weight.grad, (grad * out).sum(0), 1e-5)


def test_parameter_gradients_stay_local(two):
    two.run(local_parameter_gradients)


def input_without_gradient(kind, sizes, options):
    layer, x = kind(3, **options), sample((sum(sizes), 3, 4))
    oracle = Oracle(layer, x)
    grad = oracle.cotangent(x)
    mine = share(x, sizes).clone().requires_grad_(dist.get_rank() == 0)
    layer(mine.clone()).backward(share(grad, sizes))
    if dist.get_rank() == 0:
        assert_close(mine.grad, share(oracle.gradients(grad)["x"], sizes), 1e-4)


@both
@pytest.mark.parametrize("sizes", [(3, 4), (3, 0)])
@pytest.mark.parametrize("affine", [True, False])
def test_a_rank_whose_input_needs_no_gradient_joins_backward(two, kind, sizes, affine):
    two.run(input_without_gradient, kind, sizes, {"affine": affine})


def frozen():
    assert not InPlaceABNSync(3).requires_grad_(False)(sample((4, 3))).requires_grad


def test_no_graph_if_no_rank_needs_one(two):
    two.run(frozen)


def count_collectives(dtype):
    layer = InPlaceABNSync(3).to(dtype)
    # An empty batch is often made with no thought for its dtype.
    x = sample((5, 3, 2), dtype) if dist.get_rank() else torch.empty(0, 3)
    with collectives() as forward:
        out = layer(x.requires_grad_().clone())
    with collectives() as backward:
        out.sum().backward()
    return forward, backward


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_one_collective_each_way_whatever_the_batch(two, dtype):
    empty, full = two.run(count_collectives, dtype)
    assert empty == full
    assert [[dtype for _, dtype in calls] for calls in full] == [[torch.float64]] * 2


def eval_on_one_rank(kind, tracks):
    if dist.get_rank() == 1:
        layer, x = randomise(kind(3, track_running_stats=tracks)).eval(), sample((4, 3, 5))
        oracle, grad = Oracle(layer, x), sample(x.shape)
        with collectives() as calls:
            out = layer(x.requires_grad_().clone())
            out.backward(grad)
        assert not calls
        assert_close(out, oracle.out, 1e-5)
        assert_close(x.grad, oracle.gradients(grad)["x"], 1e-4)


@both
@pytest.mark.parametrize("tracks", [True, False])
def test_eval_on_one_rank_has_no_collective(two, kind, tracks):
    two.run(eval_on_one_rank, kind, tracks)


def overwrites_and_saves_its_output():
    x = sample((4, 3, 5)).requires_grad_().clone()
    out = InPlaceABNSync(3, inplace=True)(x)
    assert out.data_ptr() == x.data_ptr()
    large = [t for t in out.grad_fn.saved_tensors if t is not None and t.numel() >= x.numel()]
    assert [tensor.data_ptr() for tensor in large] == [out.data_ptr()]
    untouched = x.detach().clone()
    InPlaceABNSync(3)(x)
    assert torch.equal(x, untouched)


def test_in_place_sync_holds_one_tensor(two):
    two.run(overwrites_and_saves_its_output)


def as_on_nccl():
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        joined_batch(InPlaceABNSync, (0, 5), (7, 3), torch.float16)
        joined_batch(InPlaceABNSync, (2, 5), (7, 3), torch.float64)
        return count_collectives(torch.float16)


def test_the_bare_message_of_other_backends(two):
    assert two.run(as_on_nccl) == [([(9, torch.float64)], [(9, torch.float64)])] * 2
