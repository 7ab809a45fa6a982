"""torchvision's ResNet-50 on two ranks, under each wrapper. These run in `make test-full`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import abnkit
from tests.rewrite.same import assert_close, blocks, held, images, scrambled
from tests.sync.joined import StockTwin, small_model
from tests.sync.ranks import Ranks
from tests.sync.test_sharded import shard, whole

resnet = pytest.importorskip("torchvision.models.resnet")
accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")


def by_hand(wrap):
    def train(model, batches):
        model = wrap(model)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for x in batches:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            gradient = torch.cat([whole(p.grad).flatten() for p in model.parameters()])
            optimizer.step()
        return gradient, held(model, x)

    return train


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, x, _):
        self.held = held(self.model, x)
        return self.model(x).square().mean()

    def on_after_backward(self):
        self.gradient = torch.cat([p.grad.flatten() for p in self.parameters()])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


class Joined(lightning.fabric.plugins.environments.LightningEnvironment):
    """These ranks have their process group already."""

    creates_processes_externally = True
    local_rank = global_rank = staticmethod(dist.get_rank)
    world_size = staticmethod(dist.get_world_size)


def by_lightning(model, batches, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "plugins": [Joined()]}
    ranks["use_distributed_sampler"] = False
    trainer = lightning.Trainer(max_epochs=1, precision="64-true", **ranks, **quiet, **options)
    trainer.fit(task := Task(model), torch.utils.data.DataLoader(batches, batch_size=None))
    return task.gradient, task.held


TRAINERS = {
    "DDP": by_hand(nn.parallel.DistributedDataParallel),
    "FSDP1": by_hand(lambda model: shard(model, 1, (resnet.Bottleneck,), backward_prefetch=None)),
    "FSDP2": by_hand(lambda model: shard(model, 2, (resnet.Bottleneck,))),
    "Lightning": by_lightning,
}


def two_steps(name):
    # With few classes, since FSDP's gathered classifier would count as held.
    stock = scrambled(resnet.resnet50(num_classes=10))
    batches = images(2, 2, 4, 3, 64, 64)[dist.get_rank()]
    models = abnkit.convert(copy.deepcopy(stock)), stock
    (got, ours), (expected, theirs) = (TRAINERS[name](model, batches) for model in models)
    return float((got - expected).norm() / expected.norm()), ours / theirs


@pytest.mark.parametrize("name", TRAINERS)
def test_resnet50_has_stocks_gradients_and_saves_memory(name):
    with Ranks(2) as ranks:
        for error, share in ranks.run(two_steps, name, timeout=300):
            assert error < 1e-9 and share < 0.6


def synchronised_by_lightning():
    model, x = small_model(abnkit.InPlaceABN, scale="signed").double(), images(2, 1, 3, 3, 4, 4)
    stock = StockTwin(model)
    by_lightning(model, x[dist.get_rank()], sync_batchnorm=True)
    stock(x.flatten(0, 2))  # the task runs forward once more, to measure it
    stock(x.flatten(0, 2)).square().mean().backward()
    stock.check(model, torch.float64)


def test_lightnings_sync_batchnorm_synchronises_the_layers():
    with Ranks(2) as ranks:
        ranks.run(synchronised_by_lightning, timeout=300)


def test_accelerate_loads_key_by_key():
    stock = scrambled(blocks())
    with accelerate.init_empty_weights(include_buffers=True):
        model = abnkit.convert(blocks().double())
    for key, value in copy.deepcopy(stock.state_dict()).items():
        accelerate.utils.set_module_tensor_to_device(model, key, "cpu", value)
    assert_close(model(x := images()), stock(x))
