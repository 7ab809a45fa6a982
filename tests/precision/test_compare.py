import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.common.measure import relative_error
from abnkit.precision import compare_precision, keep_float32
from abnkit.precision.compare.comparing import smallest_cure
from abnkit.reports.figures import png_bytes
from tests.precision.models import Apply, attention_network


def layers(report):
    return {(layer.module, layer.phase): layer for layer in report.layers}


def test_errors_are_those_of_real_casts():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)), torch.randn(64, 32)
    report = compare_precision(model, x, autocast=False)
    exact = copy.deepcopy(model).double()
    hidden = exact[:2](x.double())
    for name in ("float16", "bfloat16"):
        half, last = copy.deepcopy(model).to(getattr(torch, name)), layers(report)["2", "forward"]
        inherited = relative_error([half[:2](x.to(getattr(torch, name)))], [hidden])
        added = relative_error([half[2](hidden.to(getattr(torch, name)))], [exact[2](hidden)])
        assert last.inherited[name] == pytest.approx(inherited, rel=0.01)
        assert last.added[name] == pytest.approx(added, rel=0.01)
    assert report.float32_modules == [] and "no module needs float32" in str(report)
    backward = layers(report)["0", "backward"]
    assert 0 < backward.inherited["float16"] < backward.inherited["bfloat16"] / 4 < 0.01


class Lossy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        offset = grad.abs().max() * 2000
        return grad + offset - offset


@pytest.mark.parametrize(
    ("function", "phase", "after"),
    [(lambda x: x + 2000 - 2000, "forward", "2"), (Lossy.apply, "backward", "0")],
)
def test_the_layer_that_adds_an_error_and_the_one_that_inherits_it(function, phase, after):
    model = nn.Sequential(nn.Linear(16, 16), Apply(function), nn.Linear(16, 16))
    report = compare_precision(model, torch.randn(32, 16))
    found = layers(report)
    assert found["1", phase].added["float16"] > 0.1 > 0.002 > found["1", phase].inherited["float16"]
    assert (
        found[after, phase].inherited["float16"]
        > 0.1
        > 0.002
        > found[after, phase].added["float16"]
    )
    assert report.float32_modules == ["1"] and report.shown_rows()[0]["module"] == "1"
    assert report.steps["float16"].finite and not report.steps["float16"].accurate


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("change", [lambda model: model, abnkit.convert])
def test_finds_each_module_that_overflows_and_no_other(autocast, change):
    parts = (attention_network(gain) for gain in (400, 1, 400))
    model, x = change(nn.Sequential(*parts, nn.BatchNorm1d(6), nn.ReLU())), torch.randn(4, 6, 8)
    report = compare_precision(model, x, autocast=autocast)
    assert report.float32_modules == ["0.2", "2.2"] and report.cured.accurate
    broken = [x.module for x in report.layers if x.added["float16"] == math.inf]
    assert set(broken) == {"0.2", "2.2"}
    assert not report.steps["float16"].finite and report.steps["bfloat16"].finite
    exact = copy.deepcopy(model).double()(x.double())
    keep_float32(model if autocast else model.half(), report.float32_modules)
    with torch.autocast("cpu", torch.float16, autocast):
        assert relative_error([model(x if autocast else x.half())], [exact]) < 0.02
    assert compare_precision(model, x, autocast=autocast).float32_modules == []


def test_a_running_statistic_that_overflows():
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(2), nn.Linear(2, 2))
    assert compare_precision(model, torch.randn(16, 2) * 2e3, autocast=False).float32_modules == [
        "1"
    ]


def test_a_module_that_refuses_16_bits():
    model = nn.Sequential(nn.Linear(4, 4), Apply(torch.linalg.inv), nn.Linear(4, 4))
    nn.init.eye_(model[0].weight)
    report = compare_precision(model, torch.eye(4) * 9, autocast=False)
    assert report.float32_modules == ["1"] and "raises" in str(report)


def test_a_loss_that_no_module_cures():
    def loss(out):
        return (
            out.to(
                torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else out.dtype
            )
            * 1e9
        ).sum()

    report = compare_precision(nn.Linear(2, 2), torch.ones(2), loss=loss)
    assert report.float32_modules == [] and "No set of modules cures" in str(report)


class Awkward(nn.Module):
    """It draws, counts on a write in place, and calls one layer twice in a checkpoint."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(16, 16), nn.Linear(16, 16)
        self.relu, self.drop, self.norm = nn.ReLU(inplace=True), nn.Dropout(), nn.BatchNorm1d(16)

    def forward(self, x, *, gain):
        y = self.first(x.mul_(gain * (1 + random.random())))
        self.relu(y)
        y = checkpoint(lambda y: self.shared(self.shared(y).tanh()), y, use_reentrant=False)
        return {
            "out": self.drop(self.norm(y) + torch.randn_like(y)),
            "least": y.min() * 0 - math.inf,
        }


def test_changes_nothing_and_draws_the_same_numbers():
    model, x = Awkward(), torch.randn(32, 16)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state(), random.getstate()))
    with torch.no_grad():
        report = compare_precision(model, x, kwargs={"gain": 2})
    assert report.float32_modules == [] and report.steps["float16"].output < 5e-3
    assert max(layer.added["float16"] or 0 for layer in report.layers) < 0.05
    assert ("shared", "backward") in layers(report)
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before[:3], rtol=0, atol=0
    )
    assert random.getstate() == before[3] and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(("lists", "needed"), [("cpu", ["1"]), ("cuda", [])])
def test_cudas_lists(lists, needed):
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: (x + 20).exp().log()))
    report = compare_precision(model, torch.randn(4, 2), autocast_lists=lists)
    assert report.float32_modules == needed and report.autocast_lists == lists


def test_the_report():
    model = nn.Sequential()
    model.add_module("<b>$\\x$", attention_network(400))
    report = compare_precision(model, torch.randn(4, 6, 8))
    assert png_bytes(report.plot()).startswith(b"\x89PNG") and "<b>$" not in report._repr_html_()
    assert [*report.rows()[0]][2:4] == ["float16 inherited", "float16 added"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": torch.float32}, "dtype must be"),
        ({"tolerance": 2}, "tolerance must be"),
        ({"loss": lambda out: out}, r"one number, got shape \(2,\)"),
        ({"loss": lambda out: out.sum() / 0}, "not finite in float32 either"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        compare_precision(nn.Linear(2, 2), torch.ones(2), **arguments)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_exactly_what_is_needed_in_any_order(seed):
    generator, tried = random.Random(seed), set()
    leaves = [f"{a}.{b}.{c}" for a in range(4) for b in range(4) for c in range(4)]
    names = [*{leaf[:size] for leaf in leaves for size in (0, 1, 3, 5)}]
    needed = sorted({generator.choice([n for n in sorted(names) if n[:1] == a]) for a in "013"})

    def cures(kept):
        tried.add(kept)
        return all(any(name.startswith(outer) for outer in kept) for name in needed)

    assert smallest_cure(generator.sample(sorted(names), len(names)), cures) == needed
    assert len(tried) < len(names)


def test_the_search_tries_a_pattern_where_more_modules_would_undo_the_cure():
    names = [f"block.{i}.{part}" for i in range(12) for part in ("mlp", "mlp.wo", "mlp.wi")]
    needed, tried = {name for name in names if name.endswith("wo")}, []
    assert set(smallest_cure(names, lambda kept: tried.append(kept) or kept == needed)) == needed
    assert len(tried) == 3


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(8) / 8))

    def forward(self, x):
        return (x * (torch.arange(len(x))[:, None] * self.frequencies.float()).cos()).to(x.dtype)


def test_a_rounded_buffer_is_named_and_the_printed_line_cures_it():
    model, x = nn.Sequential(nn.Linear(8, 8), Rotary(), nn.Linear(8, 8)), torch.randn(4096, 8)
    exact = copy.deepcopy(model).double()(x.double())
    report = compare_precision(model, x, dtype=torch.bfloat16, autocast=False)
    assert (report.float32_modules, report.rounded_buffers) == (["1"], ["1.frequencies"])
    assert relative_error([copy.deepcopy(model).bfloat16()(x.bfloat16())], [exact]) > 0.1
    eval(next(line for line in str(report).splitlines() if "keep_float32" in line))
    assert relative_error([model(x.bfloat16())], [exact]) < 0.01


@pytest.mark.parametrize(
    ("dtype", "bits"), [("tf32", 11), (torch.float8_e4m3fn, 4), (torch.float8_e5m2, 3)]
)
@pytest.mark.parametrize("layer", [lambda: nn.Linear(16, 16), lambda: nn.Conv1d(16, 16, 3)])
def test_formats_that_round_the_operands_of_products(dtype, bits, layer):
    def rounded(values):
        mantissa, exponent = values.detach().double().frexp()
        return torch.ldexp((mantissa * 2**bits).round(), exponent - bits)

    model, x = layer(), torch.randn(4, 16, 16) * 1e6
    report, exact = compare_precision(model, x, dtype=dtype), model.double()(x.double())
    model.weight.data = rounded(model.weight)
    (step,) = report.steps.values()
    assert step.output == pytest.approx(relative_error([model(rounded(x))], [exact]), rel=0.01)
    assert 2**-bits / 8 < step.gradient < 2**-bits and png_bytes(report.plot())


def test_a_kept_module_is_not_rounded_in_either_pass():
    model = keep_float32(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), "")
    (step,) = compare_precision(model, torch.randn(4, 8), dtype=torch.float8_e5m2).steps.values()
    assert step.output == step.gradient == 0


def test_the_plot_of_a_large_model_names_the_few_modules_that_matter():
    layers = [nn.Identity() for _ in range(60)]
    layers[37] = Apply(lambda x: x + 20 - 20)
    report = compare_precision(nn.Sequential(nn.Linear(4, 4), *layers), torch.randn(4, 4))
    names = [label.get_text() for label in report.plot().axes[-1].get_xticklabels()]
    assert names[0] == "38" and len(names) <= 8


@pytest.mark.slow
def test_a_t5_whose_feed_forward_overflows():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(50, (2, 6))
    batch, name = {"input_ids": ids, "labels": ids}, "encoder.block.1.layer.1.DenseReluDense.wo"

    def first():
        with abnkit.trace_precision(model) as report, torch.autocast("cpu", torch.float16):
            model(**batch).loss.backward()
        assert "aten.log" in [finding.op for finding in report.harmless]
        return report.first

    assert first() is None
    model.get_submodule(name).weight.data *= 1e5
    assert first().module == name
    assert compare_precision(model, kwargs=batch).float32_modules == [name]
    keep_float32(model, name)
    assert first() is None
