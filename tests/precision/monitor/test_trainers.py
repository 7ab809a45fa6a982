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


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model, optimizer, _ = run = made()
    with abnkit.monitor_precision(model, optimizer, every=1, folder=tmp_path) as report:
        train(*run, 2)
    from_the_manual("to_tensorboard")(tmp_path)
    points = events.EventAccumulator(str(tmp_path)).Reload().Scalars("largest/square")
    expected = [row["largest"] for row in report.rows() if row["module"] == "square"]
    assert [point.value for point in points] == expected
