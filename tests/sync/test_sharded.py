"""Converted models and `Stepper` under FullyShardedDataParallel and `fully_shard`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy, always_wrap_policy

import abnkit
from abnkit.precision import Policy
from tests.rewrite.same import Block, assert_close, blocks, held, images, scrambled
from tests.sync.joined import StockTwin, small_model

UNITS = {"root": (), "blocks": (Block,), "layers": (nn.Conv2d, nn.BatchNorm2d)}


def shard(model, version, units=(Block,), dtype=None, **options):
    if version == 1:
        if dtype:
            casts = dict.fromkeys(["param_dtype", "buffer_dtype"], dtype)
            options["mixed_precision"] = fsdp.MixedPrecision(
                **casts, reduce_dtype=torch.float32, _module_classes_to_ignore=()
            )
        policy = ModuleWrapPolicy(units) if units else None
        return fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
        )
    options["mp_policy"] = fsdp.MixedPrecisionPolicy(dtype, dtype and torch.float32)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*(m for m in model.modules() if isinstance(m, units)), model):
        fsdp.fully_shard(part, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gradients(model, x):
    model(x).double().sin().sum().backward()
    return torch.cat([whole(p.grad).flatten() for p in model.parameters() if p.grad is not None])


def two_steps(version, units, strategy, options):
    stock, x = scrambled(blocks(3)), images(2, 4, 4, 8, 8)[dist.get_rank()]
    models = [abnkit.convert(copy.deepcopy(stock), strategy), stock]
    models = [shard(model, version, UNITS[units], **options) for model in models]
    for _ in range(2):
        assert_close(*(gradients(model, x) for model in models))
    return [held(model, x) for model in models]


@pytest.mark.parametrize("strategy", ["recompute", "inplace"])
@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize(
    ("version", "options"),
    [
        (1, {"backward_prefetch": None}),
        (1, {"use_orig_params": True, "forward_prefetch": True}),
        (1, {"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}),
        (2, {"reshard_after_forward": True}),
        (2, {"reshard_after_forward": False}),
    ],
    ids=str,
)
def test_gradients_are_stocks(two, version, options, units, strategy):
    for ours, theirs in two.run(two_steps, version, units, strategy, options):
        assert ours < 0.7 * theirs


def in_16_bits(version, kind):
    stock, x = scrambled(blocks(2)), images(2, 4, 4, 8, 8)[dist.get_rank()]
    for block in stock[:2]:  # with no kink, at which rounding could pick the other side
        block.relu = block.leaky = nn.ELU()
    model = copy.deepcopy(stock).float()
    for block in model[:2] if kind == "ABN" else ():
        state, block.bn = (
            block.bn.state_dict(),
            abnkit.ABN(4, activation="identity", scale="signed"),
        )
        block.bn.load_state_dict(state)
    model = shard(
        abnkit.convert(model, bits=8 if kind == "8 bits" else None), version, dtype=torch.bfloat16
    )
    stock = shard(stock, version)
    got, expected = gradients(model, x.float()), gradients(stock, x)
    variances = [[b for n, b in m.named_buffers() if "running_var" in n] for m in (model, stock)]
    torch.testing.assert_close(*variances, rtol=3e-2, atol=0, check_dtype=False)
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", ["converted", "8 bits", "ABN"])
@pytest.mark.parametrize("version", [1, 2])
def test_mixed_precision(two, version, kind):
    assert max(two.run(in_16_bits, version, kind)) < 3e-2


POLICIES = {
    "mixed precision": {
        "auto_wrap_policy": ModuleWrapPolicy([nn.Conv2d]),
        "mixed_precision": fsdp.MixedPrecision(reduce_dtype=torch.float64),
    },
    "every module": {"auto_wrap_policy": always_wrap_policy, "use_orig_params": True},
}


def with_wrapped_proxies(policy):
    """These policies pick every `_BatchNorm`, and so each layer's proxy, as a unit of its own."""
    plain, x = small_model(abnkit.InPlaceABN, scale="signed").double(), images(4, 3, 5, 5)
    stock, model = StockTwin(plain), copy.deepcopy(plain)
    if policy in POLICIES:
        model = fsdp.FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), **POLICIES[policy]
        )
    else:
        model = shard(model, 2, (nn.modules.batchnorm._BatchNorm, abnkit.ABN))
    for each in (model, stock):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        each(x).sin().sum().backward()
        optimizer.step()
        torch.optim.swa_utils.update_bn([x, x + 1], each)
    assert_close(model.eval()(x), stock.eval()(x))
    assert list(model.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("policy", [*POLICIES, "fully_shard"])
def test_policies_that_pick_batch_norms(two, policy):
    two.run(with_wrapped_proxies, policy)


def steps_with_one_bad_shard(version, options):
    x, twin = images().float(), scrambled(blocks(2)).float()
    model = shard(abnkit.convert(copy.deepcopy(twin)), version, **options)
    steppers = [
        Policy("O1").stepper(torch.optim.SGD(m.parameters(), 1), loss_scale=4)
        for m in (model, twin)
    ]
    taken = []
    for number in range(3):
        for each, stepper in zip((model, twin), steppers, strict=True):
            stepper.backward(each(x).square().mean())
            grads = [p.grad for p in each.parameters() if p.grad is not None and p.grad.numel()]
            if number == 1 and (each is twin or dist.get_rank() == 1):
                getattr(grads[0], "to_local", lambda: grads[0])().view(-1)[0] = torch.inf  # noqa: B023
            taken.append(stepper.step(max_norm=0.01))
    assert steppers[0].loss_scale == steppers[1].loss_scale == 2
    torch.testing.assert_close(model(x), twin(x), rtol=1e-4, atol=1e-4)
    return taken[::2]


@pytest.mark.parametrize(("version", "options"), [(1, {}), (1, {"use_orig_params": True}), (2, {})])
def test_shards_skip_and_clip_together(two, version, options):
    assert two.run(steps_with_one_bad_shard, version, options) == [[True, False, True]] * 2
