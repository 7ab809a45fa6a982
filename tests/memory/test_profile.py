"""The profiler's figures, against counts by hand and against the allocator's."""

import cProfile
import gc
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit import profile_memory
from abnkit.lab.compare.comparing import DEFAULT_METHODS
from abnkit.lab.models import build_model
from abnkit.lab.workload.methods import apply_method
from abnkit.precision import Policy
from abnkit.remat.sizes import parse_size
from abnkit.reports.figures import png_bytes
from tests.conftest import BEST, use_backend
from tests.memory.models import unit
from tests.saved import bytes_held


def network(method="stock", device="cpu"):
    with torch.device(device):
        return apply_method(build_model("resnet8", activation="leaky_relu"), method)


@pytest.fixture
def on_native_kernels(method, monkeypatch):
    yield from [None] if method in ("stock", "checkpoint") else use_backend(BEST, monkeypatch)


def layers_of(report):
    return {layer.name: layer.saved_bytes for layer in report.layers}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x + self.weight)


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_storage_goes_to_the_first_layer_that_saves_it(device):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 64), nn.Tanh()).to(device)
    report = profile_memory(model, torch.ones(10, 8, device=device))
    assert layers_of(report) == {"0": 320, "1": 1280, "3": 2560}
    assert [(op.name, op.saved_bytes) for op in report.ops] == [
        ("tanh", 2560),
        ("relu", 1280),
        ("addmm", 320),
    ]
    assert report.saved_bytes == 4160
    # Tanh's backward has its gradient and its result beside all that is held.
    assert report.peak_bytes == pytest.approx(4160 + 2 * 2560, abs=16)
    assert report.parameter_bytes == report.gradient_bytes == 4 * (9 * 32 + 33 * 64)


def test_views_count_as_their_whole_storage_and_only_once():
    x = torch.ones(1000)
    assert profile_memory(Function(lambda y: y[:1] * y[1:2]), x).saved_bytes == x.nbytes


def test_a_dropped_branch_holds_nothing():
    assert profile_memory(Function(lambda y: (y.exp(), y + 1)[1]), torch.ones(99)).saved_bytes == 0


def test_what_is_held_behind_autograds_back_counts():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            ctx.twice = y + y
            return y * y

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.twice

    assert profile_memory(Function(Square.apply), torch.ones(100)).saved_bytes == 400


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_holds_its_input(reentrant):
    model = Function(
        lambda y: checkpoint(lambda z: z.sin().sin().sin(), y, use_reentrant=reentrant)
    )
    report = profile_memory(model, torch.ones(1000))
    assert (report.saved_bytes, report.ops[0].name[:10]) == (4000, "checkpoint")
    assert report.peak_bytes > 5 * 4000


def test_enclosing_hooks_still_do_their_job():
    model, x = Function(lambda y: y.sin().sin()), torch.ones(1000)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        assert profile_memory(model, x).saved_bytes == 4000
    assert profile_memory(model, x).saved_bytes == 8000


@pytest.mark.parametrize(("bits", "share"), [(None, 1 / 2), (8, 1 / 8)])
def test_inside_recompute(bits, share):
    model, x = nn.Sequential(abnkit.ABN(4), nn.Conv2d(4, 4, 1)), torch.randn(2, 4, 64, 64)
    plain = profile_memory(model, x)
    with abnkit.recompute(bits):
        report = profile_memory(model, x)
    assert report.saved_bytes / plain.saved_bytes == pytest.approx(share, abs=0.02)
    assert [layer.name for layer in report.layers] == ["0"]


def test_a_fused_call_counts_for_its_norm():
    report = profile_memory(network("recompute"), torch.randn(2, 3, 16, 16))
    activation, channel_table = 2 * 16**3 * 4, 4 * 16 * 8
    assert layers_of(report)["layer1.0.bn2"] == activation + channel_table
    assert report.ops[0].name == "activated_batch_norm"


def public_count(model, x):
    """Bytes alive after forward, from nothing but the profiler's public events."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = model(x).mean()
    del loss
    return x.nbytes + sum(event.self_cpu_memory_usage for event in profiler.events())


@pytest.mark.parametrize("method", DEFAULT_METHODS)
def test_agrees_with_the_allocator(method, on_native_kernels):
    model, x = network(method), torch.randn(8, 3, 32, 32)
    report = profile_memory(model, x)
    # The checkpoints' copies of the random generator are all that the tracker does not see.
    assert report.saved_bytes == pytest.approx(public_count(model, x), rel=0.01)
    if method != "planned":  # which keeps more than it hands to saved-tensor hooks
        norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
        tables = sum(4 * 8 * norm.num_features for norm in norms if hasattr(norm, "_abnkit"))
        held = bytes_held(model, lambda: model(x)) + tables  # no hook sees the engine's tables
        assert report.saved_bytes == pytest.approx(held, rel=0.001)
    assert report.saved_bytes == sum(layer.saved_bytes for layer in report.layers)
    assert report.saved_bytes < report.peak_bytes <= report.allocator_peak_bytes


@pytest.mark.parametrize("method", DEFAULT_METHODS)
def test_peak_is_the_allocators_where_no_library_has_a_workspace(method, on_native_kernels):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(32, 32), nn.BatchNorm1d(32)

        def forward(self, x):
            return F.leaky_relu_(self.norm(self.linear(x)) + x)

    model = apply_method(nn.Sequential(*(Block() for _ in range(6))), method)
    report = profile_memory(model, torch.randn(16384, 32))
    assert report.peak_bytes == pytest.approx(report.allocator_peak_bytes, rel=0.01)


def test_gradients_are_added_up_in_place():
    report = profile_memory(Function(lambda y: y.mean() + (-y).mean()), torch.ones(100_000))
    assert report.peak_bytes == pytest.approx(report.allocator_peak_bytes, rel=0.001)


def test_peak_includes_what_a_kernel_allocates_inside(best):
    """The kernel has to copy a residual of another layout, and frees the copy before it returns."""
    layer, x = abnkit.ABN(8), torch.randn(8, 8, 32, 32)
    reports = [
        profile_memory(layer, x, torch.randn_like(x, memory_format=layout))
        for layout in (torch.contiguous_format, torch.channels_last)
    ]
    assert reports[1].peak_bytes - reports[0].peak_bytes == pytest.approx(x.nbytes, rel=0.01)
    for report in reports:
        assert report.peak_bytes == pytest.approx(report.allocator_peak_bytes, rel=0.01)


# A plan is made for its device.
@pytest.mark.parametrize("method", [method for method in DEFAULT_METHODS if method != "planned"])
@pytest.mark.parametrize("precision", [None, torch.bfloat16, Policy("O2", torch.bfloat16)], ids=str)
def test_meta_gives_the_real_figures(method, precision):
    real, meta = (
        profile_memory(network(method, d), torch.randn(4, 3, 16, 16, device=d), precision=precision)
        for d in ("cpu", "meta")
    )
    assert meta.saved_bytes == pytest.approx(real.saved_bytes, rel=0.001)
    assert meta.peak_bytes == pytest.approx(real.peak_bytes, rel=0.001)
    assert meta.allocator_peak_bytes is None


@pytest.mark.parametrize(
    ("precision", "parameter", "activation", "state"),
    [
        (torch.float32, 4, 4, 8),
        (torch.float64, 8, 8, 16),
        (torch.float16, 4, 2, 8),
        (Policy("O2"), 2, 2, 12),
        (Policy("O3"), 2, 2, 4),
    ],
    ids=str,
)
def test_bytes_of_each_precision(precision, parameter, activation, state):
    model = nn.Linear(64, 64, bias=False, device="meta")
    x = torch.empty(1000, 64, device="meta")
    report = profile_memory(model, x, precision=precision, optimizer="Adam")
    assert report.parameter_bytes == report.gradient_bytes == parameter * 64**2
    assert report.saved_bytes == activation * x.numel()
    assert report.optimizer_bytes == state * 64**2


@pytest.mark.parametrize("method", ["stock", "checkpoint", "recompute"])
@pytest.mark.parametrize("precision", [None, torch.float16], ids=str)
def test_the_largest_batch_fits_and_one_more_does_not(method, precision):
    def at(batch):
        x = torch.empty(batch, 3, 64, 64, device="meta")
        return profile_memory(network(method, "meta"), x, precision=precision, optimizer="adam")

    largest = at(3).largest_batch("100 MiB")
    assert at(largest).total_peak_bytes <= 100 * 2**20 < at(largest + 1).total_peak_bytes


@pytest.mark.parametrize(
    ("argument", "batch"),
    [
        ([torch.ones(3, 8, 8), torch.ones(3, 9, 8)], 2),
        ([torch.ones(3, 8, 8)] * 5, 5),
        ([torch.ones(4, 3, 8, 8), torch.ones(4, 3, 4, 4)], 4),
    ],
    ids=["images of two sizes", "images", "pyramid"],
)
def test_the_batch_of_a_list(argument, batch):
    class OnEach(nn.Conv2d):
        def forward(self, items):
            return [nn.Conv2d.forward(self, x) for x in items]

    assert profile_memory(OnEach(3, 4, 1), argument).batch == batch


def test_the_work_is_linear_in_depth():
    def calls(depth):
        blocks = ((nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU()) for _ in range(depth))
        model = nn.Sequential(*(layer for block in blocks for layer in block))
        with cProfile.Profile() as profiler:
            profile_memory(model, torch.randn(2, 2, 2, 2))
        return sum(entry.callcount for entry in profiler.getstats())

    calls(1)
    assert calls(32) < 9 * calls(4)


def test_largest_batch_at_the_edges():
    report = profile_memory(nn.Linear(100, 100), torch.ones(5, 2, 100), optimizer="sgd")
    assert report.largest_batch(3 * 40_400) == 0
    assert report.largest_batch(report.total_peak_bytes) >= 5
    assert report.largest_batch("1GB", batch=2) == pytest.approx(
        0.4 * report.largest_batch(1e9), abs=1
    )
    with pytest.raises(ValueError, match="needs batch="):
        replace(report, batch=None).largest_batch("1GB")


@pytest.mark.parametrize(
    ("text", "size"),
    [("16GiB", 2**34), (" 1.5 gb", 15 * 10**8), ("24G", 24 * 2**30), ("512Mi", 2**29), ("7 B", 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("size", ["", "lots", "-1GB", "0", "16 GiBs", float("nan"), True, None])
def test_bad_sizes(size):
    with pytest.raises(ValueError, match="memory size"):
        parse_size(size)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.ReLU(inplace=True), unit(3, 4), nn.Dropout(), abnkit.ABN(4))
        self.tied = self.body[1][0].weight
        self.calls, self.seen, self.plain = 0, [], torch.zeros(1)

    def forward(self, x, fail=False):
        self.calls += 1
        self.seen.append(len(x))
        self.plain += 1
        self.tied.data.clamp_(min=0)
        out = self.body(x)
        return 1 / 0 if fail else out


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("precision", [None, torch.float64, Policy("O2", torch.bfloat16)], ids=str)
def test_leaves_everything_as_it_was(precision, fail):
    def everything():
        state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        gradients = [p.grad for p in model.parameters()]
        return [x, model.plain, *model.parameters(), *model.buffers(), *gradients, *state]

    model, x = Stateful(), torch.randn(2, 3, 4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(x.clone()).square().sum().backward()
    optimizer.step()
    before, generator = [(t, t.clone()) for t in everything()], torch.get_rng_state()

    arguments = {"kwargs": {"fail": fail}, "precision": precision, "optimizer": optimizer}
    if fail:
        with pytest.raises(ZeroDivisionError):
            profile_memory(model, x, **arguments)
    else:
        report = profile_memory(model, x, **arguments)
        assert report.optimizer_bytes >= 2 * sum(p.nbytes for p in model.parameters())

    for now, (tensor, values) in zip(everything(), before, strict=True):
        assert now is tensor and now.dtype == values.dtype and torch.equal(now, values)
    assert (model.calls, model.seen) == (1, [2])
    assert torch.equal(torch.get_rng_state(), generator)
    assert model(x).dtype == torch.float32


def test_a_prepared_model_keeps_its_policy():
    model = Policy("O3", torch.bfloat16).prepare(nn.Linear(4, 4))
    assert profile_memory(model, torch.ones(2, 4), precision=Policy("O0")).parameter_bytes == 80
    assert model(torch.ones(2, 4)).dtype == torch.float32 != model.weight.dtype


def test_keeps_no_tensor_alive():
    outputs, model = [], unit(3, 4)
    model[0].register_forward_hook(
        lambda *call: outputs.append(weakref.ref(call[2].untyped_storage()))
    )
    gc.disable()
    try:
        report = profile_memory(model, torch.randn(2, 3, 4, 4))
        assert report.saved_bytes and outputs and not any(output() for output in outputs)
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nested_arguments_and_results_in_any_grad_mode(mode):
    @dataclass
    class Result:
        parts: dict

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(9, 4, sparse=True), nn.LSTM(4, 4)

        def forward(self, batch, *, scale):
            return Result({"a": [self.lstm(self.embed(batch["ids"]) * scale)], "b": None})

    model, batch = Model(), {"ids": torch.ones(7, 3, dtype=torch.long)}
    with mode():
        report = profile_memory(model, batch, kwargs={"scale": 2.0})
    assert report.batch == 7 and layers_of(report)["embed"] == batch["ids"].nbytes
    assert layers_of(report)["lstm"] > 0


def test_the_loss_holds_memory_too():
    labels = torch.zeros(50, dtype=torch.long)
    report = profile_memory(
        nn.Linear(1, 10), torch.ones(50, 1), loss=lambda y: F.cross_entropy(y, labels)
    )
    assert (report.ops[0].name, report.ops[0].saved_bytes) == ("log_softmax", 2000)


def test_a_parallel_wrapper_counts_as_one_replica():
    model, x = unit(3, 4), torch.randn(2, 3, 4, 4)
    assert profile_memory(nn.DataParallel(model), x) == profile_memory(model, x)


def test_a_compiled_model_is_measured_as_compiled():
    model, x = Function(lambda y: y.sin().sin().sin()), torch.ones(10_000)
    eager = profile_memory(model, x)
    compiled = profile_memory(torch.compile(model, backend="aot_eager_decomp_partition"), x)
    assert compiled.saved_bytes == x.nbytes == eager.saved_bytes / 3
    assert compiled.peak_bytes == compiled.allocator_peak_bytes > x.nbytes


def test_leaves_a_running_profiler_alone():
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        assert profile_memory(nn.Linear(2, 2), torch.ones(2)).allocator_peak_bytes is None
    assert profiler.events()


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (torch.sin, {}, "takes an nn.Module"),
        (nn.LazyLinear(2), {}, "lazy layers"),
        (nn.Linear(2, 2).requires_grad_(False), {}, "no output of the model requires a gradient"),
        (nn.Linear(2, 2), {"loss": lambda y: y}, r"one number.*shape \(2,\)"),
        (nn.Linear(2, 2), {"loss": torch.ones(())}, "loss must be a function"),
        (nn.Linear(2, 2), {"precision": "O1"}, "precision must be"),
        (nn.Linear(2, 2), {"precision": torch.int8}, "precision must be"),
        (nn.Linear(2, 2), {"optimizer": "lion"}, "sgd, adam, adamw"),
        (nn.Linear(2, 2), {"optimizer": torch.optim.SGD([torch.ones(1)])}, "another model"),
    ],
)
def test_bad_arguments(model, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        profile_memory(model, torch.ones(2), **arguments)


def test_a_report_shows_names_as_text():
    model = nn.Sequential()
    model.add_module(r"<b>[red]$\x$", unit(3, 4))
    report = profile_memory(model, torch.randn(2, 3, 4, 4), optimizer="sgd")
    assert "<b>[red]" in str(report) and "&lt;b&gt;[red]" in report._repr_html_()
    assert sum(row["saved_bytes"] for row in report.rows()) == report.saved_bytes
    assert png_bytes(report.plot(), dpi=20).startswith(b"\x89PNG")
    assert list(dict.fromkeys(m.phase for m in report.timeline)) == [
        "forward",
        "backward",
        "optimizer",
    ]


def test_a_model_that_holds_nothing_has_a_report():
    report = profile_memory(Function(torch.neg), torch.ones(3))
    assert "Held for backward: 0 B" in str(report) and report.plot().axes
