"""Turns the settings of a run into its data, model and loop."""

import io
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import DTYPES, Count, Range, checked
from abnkit.lab.common.results import prepare_folder, write_whole
from abnkit.lab.data import Source, load_data
from abnkit.lab.models.building import build_model
from abnkit.lab.training.checks import check_fit, check_placement
from abnkit.lab.training.loop import ClassifierTrainer, Feed, Optimizer, TrainingRecipe
from abnkit.lab.training.placement import Placement
from abnkit.lab.training.report import TrainingReport
from abnkit.lab.workload.arguments import BlockNames, ModelArgs, model_keywords
from abnkit.lab.workload.budgets import DEFAULT_BUDGET, MethodBudget, budget_for
from abnkit.lab.workload.methods import apply_method
from abnkit.lab.workload.steps import Dtype
from abnkit.precision import Policy

Method = Literal["stock", "checkpoint", "inplace", "recompute", "recompute8", "planned", "compile"]
Level = Literal["O0", "O1", "O2", "O3", "O3-norms"]
Activation = Literal["relu", "leaky_relu", "elu", "relu6", "silu", "gelu", "hardswish", "mish"]
Rate = Annotated[float, Range(0)]

_RATES_AND_DECAYS = {"sgd": (0.1, 5e-4), "adamw": (3e-3, 0.05)}


@checked
def run(
    *,
    model: Annotated[str, "a built-in name, or package.module:factory"] = "resnet8",
    model_args: ModelArgs = (),
    activation: Annotated[Activation | None, "replaces the model's ReLUs"] = None,
    weights: Annotated[Path | None, "a state dict to start from"] = None,
    method: Annotated[Method, "how activations are kept for backward"] = "stock",
    budget: MethodBudget = DEFAULT_BUDGET,
    blocks: BlockNames = (),
    sync: Annotated[bool, "normalise over all ranks"] = False,
    ranks: Annotated[int, Range(1, 1024), "replicas in this process"] = 1,
    policy: Annotated[Level | None, "O1 if dtype has 16 bits, else O0"] = None,
    dtype: Annotated[Dtype | None, "float16 if policy is O1 or above, else float32"] = None,
    cudnn: Annotated[bool, "false turns cuDNN off, and on a CPU oneDNN"] = True,
    channels_last: Annotated[bool, "the memory format of model and images"] = False,
    data: Annotated[Source, "what to train on"] = "digits",
    data_dir: Annotated[Path | None, "where the IDX files or the class folders are"] = None,
    resolution: Annotated[Count | None, "scales images to a square of this side"] = None,
    train_samples: Annotated[Count | None, "train on at most this many images"] = None,
    test_samples: Annotated[Count | None, "test on at most this many images"] = None,
    augment: Annotated[bool, "random flips and shifts"] = False,
    batch: Annotated[Count, "samples a step, over all ranks"] = 64,
    epochs: Annotated[Count, "passes over the training images"] = 5,
    optimizer: Annotated[Optimizer, "SGD has Nesterov momentum 0.9"] = "sgd",
    learning_rate: Annotated[Rate | None, "the peak: 0.1 for sgd, 0.003 for adamw"] = None,
    weight_decay: Annotated[Rate | None, "0.0005 for sgd, 0.05 for adamw"] = None,
    save: Annotated[Path | None, "a file for the state dict, written after each epoch"] = None,
    seed: Annotated[int, "of the weights, the order of the images and their augmentation"] = 0,
    device: Annotated[str, "cpu, cuda or cuda:N"] = "cpu",
    progress: Progress = no_progress,
) -> TrainingReport:
    """Trains a classifier, and tests it after each epoch.

    In a process group, every rank must call this with the same settings, and gets the same report.
    """
    placement = Placement.of(device, ranks)
    check_placement(placement, method, sync, batch)
    budget = budget_for(method, budget)
    precision = _policy(policy, dtype, cudnn)
    if save is not None and save.is_dir():
        raise InputError(f"save must name a file, and {save} is a folder")
    rate, decay = _RATES_AND_DECAYS[optimizer]
    rate = rate if learning_rate is None else learning_rate
    decay = decay if weight_decay is None else weight_decay
    recipe = TrainingRecipe(batch, epochs, optimizer, rate, decay, augment, channels_last, seed)

    progress("reading the data", 0)
    dataset = load_data(data, data_dir, resolution)
    chosen = dataset.train.sample(train_samples), dataset.test.sample(test_samples)
    if batch > len(chosen[0]):
        raise InputError(f"batch is {batch:,}, but there are {len(chosen[0]):,} training images")

    gpus = {device for device in placement.devices if device.type == "cuda"}
    with torch.random.fork_rng(list(gpus)):
        torch.manual_seed(seed)
        network = build_model(
            model,
            weights=weights,
            classes=dataset.classes,
            channels=dataset.channels,
            activation=activation,
            arguments=model_keywords(model_args),
        ).to(placement.device)
        channels = 3 if _takes_colour(network) else dataset.channels
        feed = Feed(dataset, *chosen, placement.device, channels)
        check_fit(network, model, feed, batch if sync else batch // placement.ranks)
        network = apply_method(
            network, method, sync=sync and placement.ranks > 1, budget=budget, blocks=blocks
        )
        trainer = ClassifierTrainer(network, feed, recipe, precision, placement)
        if save is not None:
            prepare_folder(save.parent)
        torch.manual_seed(seed + 1 + placement.rank)  # each rank's own dropout
        finished = []
        for epoch in trainer.epochs(progress):
            finished.append(epoch)
            if save is not None and placement.rank == 0:
                _save(network, save)
    return TrainingReport(
        model, dataset.name, method, str(precision), placement.ranks, sync, tuple(finished)
    )


def _policy(level: Level | None, dtype: Dtype | None, cudnn: bool) -> Policy:
    """Every policy is O0 in float32, so a grid may cross policies with all three dtypes."""
    if level == "O0" or dtype == "float32" or (level is None and dtype is None):
        return Policy("O0", cudnn=cudnn)
    return Policy(level or "O1", DTYPES[dtype or "float16"], cudnn)


def _takes_colour(network: nn.Module) -> bool:
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    return first is not None and first.in_channels == 3


def _save(network: nn.Module, path: Path) -> None:
    content = io.BytesIO()
    torch.save(network.state_dict(), content)
    write_whole(path, content.getvalue())
