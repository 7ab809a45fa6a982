"""The callbacks of docs/monitoring.md, in the trainers themselves."""

import re

import pytest
import torch
import torch.nn.functional as F

import abnkit
from tests.precision.monitor.runs import Network, batch, made, train
from tests.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def from_the_manual(name):
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if name in block), names := {})
    return names[name]


@pytest.mark.parametrize("scaled", [True, False])
def test_lightning(scaled, tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Network()

        def training_step(self, batch):
            with torch.autocast("cpu", torch.float16):
                return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    scaler, callback = torch.amp.GradScaler("cpu", 64), from_the_manual("LightningMonitor")()
    plugins = [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)] * scaled
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[callback],
        plugins=plugins,
        logger=False,
        enable_checkpointing=False,
    )
    batches = [batch(number, 500 if number == 6 else 1) for number in range(8)]
    trainer.fit(Task(), torch.utils.data.DataLoader(batches, batch_size=None))
    report = callback.report
    assert (report.first.step, report.first.module, report.steps) == (3, "net.square", 4)
    assert report.rows() and not report.remarks


def test_transformers(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, callback = transformers.GPT2LMHeadModel(config), from_the_manual("TrainerMonitor")()
    model.forward = torch.autocast("cpu", torch.float16)(model.forward)  # fp16=True needs a GPU
    name = "transformer.h.0.mlp.c_proj"

    class Spoil(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                model.get_submodule(name).bias.data += 1e5

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (16, 8))]
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback, Spoil]).train()
    report = callback.report
    assert (report.first.step, report.first.module, report.steps) == (2, name, 3)
    assert report.rows() and report.bundles and not report.remarks


HEALTHY = {
    "float16": (torch.float16, False),
    "bfloat16": (torch.bfloat16, False),
    "cast": (torch.bfloat16, True),
}


def small_language_model(dtype, cast):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(dtype if cast else torch.float32)
    return model, [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (32, 8))]


@pytest.mark.parametrize(("dtype", "cast"), HEALTHY.values(), ids=HEALTHY)
def test_no_false_alarm_under_the_trainer(dtype, cast, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    (model, data), callback = small_language_model(dtype, cast), from_the_manual("TrainerMonitor")()
    if dtype == torch.float16:  # fp16=True needs a GPU
        model.forward = torch.autocast("cpu", dtype)(model.forward)
    options = {"max_steps": 102, "warmup_steps": 5, "learning_rate": 2e-3, "eval_steps": 50}
    options |= {"eval_strategy": "steps", "save_strategy": "no", "bf16": dtype == torch.bfloat16}
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], **options)
    datasets = {"train_dataset": data, "eval_dataset": data}
    transformers.Trainer(model, arguments, callbacks=[callback], **datasets).train()
    assert callback.report.title() == "No fault in 102 steps.", callback.report


@pytest.mark.parametrize(("dtype", "cast"), HEALTHY.values(), ids=HEALTHY)
def test_no_false_alarm_under_lightning(dtype, cast, tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.net(**batch).loss)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 2e-3)

    task, callback = Task(), from_the_manual("LightningMonitor")()
    task.net, data = small_language_model(dtype, cast)
    options = {"precision": "bf16-true" if cast else "bf16-mixed"}
    if dtype == torch.float16:
        scaler = torch.amp.GradScaler("cpu")
        options = {"plugins": [lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}
    options |= {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    loader = torch.utils.data.DataLoader(data, batch_size=2)
    lightning.Trainer(max_steps=102, callbacks=[callback], **options).fit(task, loader, loader)
    assert callback.report.title() == "No fault in 102 steps.", callback.report


def test_monais_dice_loss_on_its_own_tensors(tmp_path):
    monai = pytest.importorskip("monai")
    model, loss = torch.nn.Conv2d(1, 1, 1).half(), monai.losses.DiceLoss(sigmoid=True)
    optimizer = torch.optim.SGD(model.parameters())
    with abnkit.monitor_precision(model, optimizer, folder=tmp_path) as report:
        for size, gain in ((8, 1), (400, 1), (8, torch.nan)):
            x = monai.data.MetaTensor(torch.randn(1, 1, size, size).half()) * gain
            loss(model(x), (x > 0).half()).backward()
            optimizer.step()
    first, last = report.findings[0], report.findings[-1]
    assert first.step == 1 and first.kind == "overflow" and "monai" in first.source.file
    assert last.op == "the data" and len(report.bundles) == 2 and not report.remarks


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model, optimizer, _ = run = made()
    with abnkit.monitor_precision(model, optimizer, every=1, folder=tmp_path) as report:
        train(*run, 2)
    from_the_manual("to_tensorboard")(tmp_path)
    points = events.EventAccumulator(str(tmp_path)).Reload().Scalars("largest/square")
    expected = [row["largest"] for row in report.rows() if row["module"] == "square"]
    assert [point.value for point in points] == expected
