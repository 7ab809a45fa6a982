"""Builds cases that compare a budget with checkpointing, on models from other libraries."""

import copy
import importlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.bench import steps
from abnkit.lab.bench.runner import BenchSettings, Case, Contender, MissingPackageError
from abnkit.lab.common.measure import seconds
from abnkit.lab.workload.methods import apply_method

Loss = Callable[[Any], Tensor]  # runs a model on the case's batch


class ModelAndLoss(NamedTuple):
    model: nn.Module
    loss: Loss


def cases(settings: BenchSettings) -> Iterator[Case]:
    yield from steps.budget_cases(settings)
    for name, make in MODELS.items():
        yield Case(name, partial(_contenders, name, make, settings.device))


def smol_lm(is_chunked: bool) -> ModelAndLoss:
    """Builds a model with the sizes of SmolLM2-135M, random weights, and LoRA of rank 8."""
    transformers, peft = _library("transformers"), _library("peft")
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1 * is_chunked)
    model = peft.inject_adapter_in_model(lora, transformers.LlamaForCausalLM(config))
    tokens = torch.randint(config.vocab_size, (1, 512))

    def chunked(model: Any) -> Tensor:
        def part(hidden: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(model.lm_head(hidden), labels)

        hidden = model.model(tokens).last_hidden_state[0, :-1]
        chunks = zip(hidden.chunk(16), tokens[0, 1:].chunk(16), strict=True)
        return torch.stack([checkpoint(part, *c, use_reentrant=False) for c in chunks]).mean()

    return ModelAndLoss(model, chunked if is_chunked else lambda m: m(tokens, labels=tokens).loss)


def narrow_bert() -> ModelAndLoss:
    transformers = _library("transformers")
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=128, intermediate_size=512, num_attention_heads=4
    )
    tokens = torch.randint(config.vocab_size, (8, 128))
    model = transformers.BertForSequenceClassification(config)
    return ModelAndLoss(model, lambda model: model(tokens, labels=tokens[:, 0] % 2).loss)


def smp_unet() -> ModelAndLoss:
    smp = _library("segmentation_models_pytorch")
    images, labels = torch.randn(4, 3, 128, 128), torch.randint(19, (4, 128, 128))
    losses = smp.losses.DiceLoss("multiclass"), smp.losses.FocalLoss("multiclass")

    def loss(model: nn.Module) -> Tensor:
        logits = model(images)
        return torch.stack([each(logits, labels) for each in losses]).sum()

    return ModelAndLoss(smp.Unet("resnet18", encoder_weights=None, classes=19), loss)


def monai_unet() -> ModelAndLoss:
    model = _library("monai").networks.nets.BasicUNet(3, 1, 14, (16, 16, 32, 64, 128, 16))
    volume, labels = torch.randn(1, 1, 48, 48, 48), torch.randint(14, (1, 48, 48, 48))
    return ModelAndLoss(model, lambda model: F.cross_entropy(model(volume), labels))


MODELS: dict[str, Callable[[], ModelAndLoss]] = {
    "SmolLM2-135M with LoRA, 512 tokens": partial(smol_lm, is_chunked=False),
    "SmolLM2 with dropout and a chunked loss": partial(smol_lm, is_chunked=True),
    "narrow BERT, 8 of 128 tokens": narrow_bert,
    "smp U-Net, Dice and focal loss, 4 at 128 px": smp_unet,
    "MONAI BasicUNet, 1 of 48 voxels cubed": monai_unet,
}


def _contenders(
    name: str, make: Callable[[], ModelAndLoss], device: torch.device
) -> list[Contender]:
    with device:
        stock, loss = make()
    for parameter in stock.train().parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    # The copy shares the weights and their gradients, so all methods fit in memory together.
    shared: Any = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    if hasattr(shared, "gradient_checkpointing_enable"):
        shared.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        apply_method(shared, "checkpoint")

    def contender(method: str, model: nn.Module, budget: str | None = None) -> Contender:
        def step() -> None:
            with nullcontext() if budget is None else abnkit.recompute(budget=budget):
                value = loss(model)
            value.backward()

        labels = {"case": name, "method": method, "budget": budget}
        return Contender(
            labels, partial(seconds, step, device), partial(steps.profiled, step, device)
        )

    checkpointed = contender("checkpoint", shared)
    same_peak = f"{checkpointed.measure()['peak_bytes'] // 2**20}MiB"
    planned = (contender("planned", stock, budget) for budget in (same_peak, "min"))
    return [contender("stock", stock), checkpointed, *planned]


def _library(name: str) -> Any:
    if find_spec(name) is None:
        raise MissingPackageError(name)
    return importlib.import_module(name)
