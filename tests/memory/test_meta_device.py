"""A transformer on the meta device has the figures of its real step."""

import copy
import json
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import abnkit
from abnkit import plan_memory, profile_memory
from abnkit.cli import main
from abnkit.lab.workload.methods import apply_method

LENGTH = 256


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(32, 96), nn.Linear(32, 32), dropout

    def forward(self, x, mask):
        heads = self.qkv(x).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, mask, self.dropout)
        return x + self.out(mixed.transpose(1, 2).flatten(2)).tanh()


class Transformer(nn.Module):
    """Like Hugging Face's models, it builds a mask only if the batch has padding."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 32), nn.Linear(32, 10, bias=False)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(3))
        self.head.weight = self.embed.weight

    def forward(self, ids, attention_mask):
        x, mask = self.embed(ids), attention_mask.bool()
        mask = None if mask.all() else mask[:, None, :, None] & mask[:, None, None, :]
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)


def tokens(padding=9):
    ids = torch.randint(10, (2, LENGTH))
    return ids, F.pad(torch.ones(2, LENGTH - padding, dtype=torch.long), (0, padding))


def on_meta(model):
    return copy.deepcopy(model).to("meta")


def assert_same(meta, real):
    assert meta.device == "meta"
    assert meta.saved_bytes == pytest.approx(real.saved_bytes, rel=0.01)
    assert meta.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)


@pytest.mark.parametrize("method", ["stock", "checkpoint", "planned"])
@pytest.mark.parametrize("padding", [0, 9])
@pytest.mark.filterwarnings("ignore:abnkit cannot meet")
def test_real_inputs_give_the_real_path(method, padding, threads, monkeypatch):
    # Attention takes a workspace for each thread. The meta device has none to measure, so for both
    # to make the same plan, the CPU's must not leave room for it in backward.
    threads(1)
    monkeypatch.setattr("abnkit.remat.corrections._unforeseen_workspaces", lambda _: Counter())
    models = Transformer(), Transformer().to("meta")
    real, meta = (
        profile_memory(apply_method(model, method, budget="min"), *tokens(padding))
        for model in models
    )
    assert_same(meta, real)


def test_a_mask_on_the_meta_device_has_no_padding():
    model, batch = Transformer(), tokens(0)
    meta = profile_memory(on_meta(model), *(x.to("meta") for x in batch))
    assert_same(meta, profile_memory(model, *batch))
    assert profile_memory(on_meta(model), *tokens()).saved_bytes > 1.5 * meta.saved_bytes


def test_dropout_keeps_attention_fused_as_on_a_gpu_unless_that_is_switched_off():
    """A CPU has no fused kernel with dropout."""
    model = Transformer(dropout=0.1)
    assert_same(profile_memory(on_meta(model), *tokens()), profile_memory(Transformer(), *tokens()))
    with sdpa_kernel(SDPBackend.MATH):
        unfused = profile_memory(on_meta(model), *tokens())
    assert_same(unfused, profile_memory(model, *tokens()))


def test_torchs_own_layer_is_fused_only_while_it_is_profiled():
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    x = torch.randn(2, LENGTH, 32)
    meta = profile_memory(on_meta(model), x.to("meta"))
    assert_same(meta, profile_memory(model, x))
    half = profile_memory(on_meta(model), x.to("meta"), precision=torch.bfloat16)
    assert half.saved_bytes < meta.saved_bytes
    heads = torch.empty(1, 1, 4, 8, device="meta", requires_grad=True)
    assert "Attention" not in F.scaled_dot_product_attention(heads, heads, heads).grad_fn.name()


def test_the_plan_is_within_15_percent_of_the_real_step():
    model, batch = Transformer(), tokens()
    frontier = plan_memory(on_meta(model), *batch)
    stock = profile_memory(model, *batch).peak_bytes
    least = profile_memory(abnkit.convert(model, budget="min"), *batch).peak_bytes
    assert frontier.stock_peak_bytes == pytest.approx(stock, rel=0.15)
    assert frontier.points[-1].peak_bytes == pytest.approx(least, rel=0.15)


@pytest.mark.parametrize("source", ["weights", "a write through a view"])
def test_a_value_that_cannot_be_known_is_not_made_up(source):
    class Reads(nn.Embedding):
        def forward(self, ids):
            ids[:1].zero_()
            return super().forward(ids) * bool((self.weight if source == "weights" else ids).all())

    with pytest.raises(RuntimeError, match="meta"):
        profile_memory(Reads(2, 2, device="meta"), torch.ones(3, dtype=torch.long))


def test_the_command_reads_the_mask_and_keeps_weights_tied(tmp_path):
    def figures(*flags):
        own = ["--model", f"{__name__}:Transformer", "--inputs", f"{__name__}:tokens"]
        assert main(["memory", *own, *flags, "--out", str(tmp_path)]) == 0
        return json.loads((tmp_path / "memory.json").read_text())

    meta, real = figures(), figures("--device", "cpu")
    assert meta["device"] == "meta" and meta["parameter_bytes"] == real["parameter_bytes"]
    assert meta["total_peak_bytes"] == pytest.approx(real["total_peak_bytes"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [None, 0, 9])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_hugging_face(name, padding):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    sizes |= {"vocab_size": 100, "num_hidden_layers": 2, "attention_probs_dropout_prob": 0.0}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    ids, mask = tokens(padding or 0)
    batch = {"input_ids": ids} | ({} if padding is None else {"attention_mask": mask})
    real = profile_memory(model.train(), kwargs=batch)
    assert_same(profile_memory(on_meta(model), kwargs=batch), real)
    planned = plan_memory(on_meta(model), kwargs=batch).stock_peak_bytes
    assert planned == pytest.approx(real.peak_bytes, rel=0.15)
