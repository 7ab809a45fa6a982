"""Models that other people wrote: no false alarm, and no changed result."""

import copy

import pytest
import torch

import abnkit
from abnkit.precision import Policy

IMAGE_MODELS = {
    "test_efficientnet": {},
    "test_convnext": {"ls_init_value": 1},  # with its default of 1e-6 no loss scale is safe
    "test_vit": {"img_size": 32},
}
TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def check(model, loss_of, level):
    policy, results = Policy(level, torch.float16), []
    for traced in (False, True):
        torch.manual_seed(0)
        twin = policy.prepare(copy.deepcopy(model))
        with abnkit.trace_precision(twin) if traced else torch.enable_grad() as report:
            with policy.context("cpu"):
                loss = loss_of(twin)
            loss.backward()
        results.append([loss, *(p.grad for p in twin.parameters() if p.grad is not None)])
    assert all(map(torch.equal, *results))
    assert report.first is None and "NaN" not in str(report)
    if level == "O0":
        assert "no activation would overflow" in str(report) and report.safe_loss_scales


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_language_models_with_padding(kind, attention, level):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **TEXT, intermediate_size=32)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    ids, mask = torch.randint(50, (2, 6)), torch.ones(2, 6, dtype=torch.long)
    mask[0, 4:] = 0
    check(model, lambda twin: twin(ids, attention_mask=mask, labels=ids).loss, level)


@pytest.mark.parametrize("level", ["O0", "O2"])
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_models(name, level):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, num_classes=4, **IMAGE_MODELS[name])
    x, labels = torch.randn(4, 3, 32, 32), torch.arange(4)
    check(model, lambda twin: torch.nn.functional.cross_entropy(twin(x), labels), level)
