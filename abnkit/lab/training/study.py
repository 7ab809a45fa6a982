"""Turns the settings of a run into its data, model and loop."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from torch import nn

from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import DTYPES, Count, Range, checked
from abnkit.lab.common.results import prepare_folder, write_whole
from abnkit.lab.data import Source, load_data
from abnkit.lab.models.building import build_model
from abnkit.lab.training.checks import check_fit, check_placement
from abnkit.lab.training.loop import BatchSource, ClassifierTrainer, Optimizer, TrainingRecipe
from abnkit.lab.training.placement import Placement
from abnkit.lab.workload.arguments import BlockNames, ModelArgs, model_keywords
from abnkit.lab.workload.budgets import DEFAULT_BUDGET, MethodBudget, budget_for
from abnkit.lab.workload.methods import apply_method
from abnkit.lab.workload.steps import Dtype, Level
from abnkit.precision import Policy
from abnkit.reports import Row

Method = Literal["stock", "checkpoint", "inplace", "recompute", "recompute8", "planned", "compile"]
Activation = Literal["relu", "leaky_relu", "elu", "relu6", "silu", "gelu", "hardswish", "mish"]
Rate = Annotated[float, Range(0)]

_RATES_AND_DECAYS = {"sgd": (0.1, 5e-4), "adamw": (3e-3, 0.05)}


@dataclass(frozen=True, repr=False)
class TrainingReport(StudyReport):
    ranks: int = 1

    @property
    def test_accuracy(self) -> float:
        """The accuracy after the last epoch, from 0 to 1."""
        return float(self.results[-1]["test_accuracy"])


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
    channels_last: Annotated[bool, "use the channels-last memory format"] = False,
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
    seed: Annotated[int, "seeds the weights, the order of the images and their augmentation"] = 0,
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
        source = BatchSource(dataset, *chosen, placement.device, channels)
        check_fit(network, model, source, batch if sync else batch // placement.ranks)
        network = apply_method(
            network, method, sync=sync and placement.ranks > 1, budget=budget, blocks=blocks
        )
        trainer = ClassifierTrainer(network, source, recipe, precision, placement)
        if save is not None:
            prepare_folder(save.parent)
        torch.manual_seed(seed + 1 + placement.rank)  # so that each rank has its own dropout masks
        finished = []
        for epoch in trainer.epochs(progress):
            finished.append(epoch)
            if save is not None and placement.rank == 0:
                _save(network, save)
    heading = f"{model} on {dataset.name}: {method}, {precision}"
    if placement.ranks > 1:
        heading += f", {placement.ranks} ranks with {'sync' if sync else 'local'} statistics"
    return _report(heading, finished, method, placement.ranks)


def _report(heading: str, epochs: list[Row], method: str, ranks: int) -> TrainingReport:
    drawn = [row | {"method": method} for row in epochs]
    charts = [Chart(Plot("epoch", y), drawn) for y in ("train_loss", "test_accuracy")]
    table = [row | {"test_accuracy": f"{row['test_accuracy']:.2%}"} for row in epochs]
    remarks = []
    if broken := [row["epoch"] for row in epochs if not math.isfinite(row["train_loss"])]:
        advice = "Lower the learning rate, or look for an overflow with abnkit.trace_precision."
        remarks.append(f"The loss was not finite in epoch {broken[0]}. {advice}")
    return TrainingReport(heading, epochs, charts, table, remarks, ranks=ranks)


def _policy(level: Level | None, dtype: Dtype | None, cudnn: bool) -> Policy:
    """Returns the policy for these settings.

    In float32 every level means O0, so a grid may cross policies with all three dtypes.
    """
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
