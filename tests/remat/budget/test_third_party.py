"""Other people's models, in small sizes."""

from functools import partial

import pytest
import torch
from torch import nn

import abnkit
from tests.remat.budget.models import assert_steps_agree, loss_of, peak_bytes, replays, twins
from tests.remat.budget.test_measured import peaks_and_warnings, stage, step
from tests.rewrite.same import assert_close

pytestmark = pytest.mark.slow


def torchvision_model(name, **options):
    return pytest.importorskip("torchvision").models.get_model(name, num_classes=5, **options)


def vit():
    models = pytest.importorskip("torchvision").models
    model = models.VisionTransformer(32, 8, 3, 2, 16, 32, dropout=0.1, num_classes=5)
    model.heads.head.weight.data.normal_()
    return model


def timm_model(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


def monai_model(name, *arguments, **options):
    return getattr(pytest.importorskip("monai.networks.nets"), name)(*arguments, **options)


class Diffusers(nn.Module):
    def __init__(self, name, *arguments, **options):
        super().__init__()
        sizes = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
        self.model = getattr(pytest.importorskip("diffusers"), name)(**sizes, **options)
        self.arguments = arguments

    def forward(self, x):
        return self.model(x, *self.arguments).sample


IMAGES, VOLUMES = (2, 3, 32, 32), (2, 3, 8, 8, 8)
TIMM = "resnet byobnet efficientnet efficientnet_gn efficientnet_evos convnext nfnet mambaout"
CODER = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
DENOISER = {
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    "dropout": 0.1,
}
VISION = {
    "torchvision efficientnet": (partial(torchvision_model, "efficientnet_b0"), (4, 3, 48, 48)),
    "torchvision vit": (vit, IMAGES),
    **{
        f"timm {name}": (partial(timm_model, f"test_{name}", drop_path_rate=0.3), (4, 3, 64, 64))
        for name in TIMM.split()
    },
    "timm vit": (partial(timm_model, "test_vit3", img_size=32, attn_drop_rate=0.1), IMAGES),
    "MONAI UNet": (
        partial(monai_model, "UNet", 3, 3, 2, (4, 8, 8), (2, 2), num_res_units=2),
        VOLUMES,
    ),
    "MONAI SegResNet": (
        partial(monai_model, "SegResNet", 3, 8, 3, dropout_prob=0.2),
        (2, 3, 16, 8, 8),
    ),
    "MONAI AttentionUnet": (
        partial(monai_model, "AttentionUnet", 3, 3, 2, (4, 8, 8), (2, 2)),
        VOLUMES,
    ),
    "MONAI DynUNet": (
        partial(monai_model, "DynUNet", 2, 3, 2, [3] * 3, (1, 2, 2), (2, 2), (4, 8, 8)),
        IMAGES,
    ),
    "MONAI DenseNet": (
        partial(monai_model, "DenseNet", 2, 3, 2, 8, 4, (6, 4), dropout_prob=0.1),
        IMAGES,
    ),
    "MONAI HighResNet": (partial(monai_model, "HighResNet", 2, 3), (2, 3, 8, 8)),
    "diffusers UNet2DModel": (partial(Diffusers, "UNet2DModel", 3, **DENOISER), (2, 3, 16, 16)),
    "diffusers AutoencoderKL": (partial(Diffusers, "AutoencoderKL", True, **CODER), (2, 3, 16, 16)),
    "diffusers VQModel": (partial(Diffusers, "VQModel", **CODER), (2, 3, 16, 16)),
}


@pytest.mark.filterwarnings("ignore:abnkit.convert has nothing")
@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("name", VISION)
def test_vision(name, budget):
    make, shape = VISION[name]
    stock, planned = twins(make(), budget)
    assert_steps_agree(stock, planned, shapes=[shape] * 3)
    assert budget is None or replays(planned)


FAMILIES = {
    **{name: {} for name in ("Bert", "Roberta", "GPT2", "GPTNeoX", "Bloom", "Mamba")},
    **{name: {"num_key_value_heads": 1} for name in ("Llama", "Qwen3", "Gemma2")},
    "Mixtral": {"num_key_value_heads": 1, "experts_implementation": "eager"},
}


def language_model(family, vocabulary):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "vocab_size": vocabulary, "use_cache": False}
    config = getattr(transformers, f"{family}Config")(**sizes, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).train()


@pytest.mark.parametrize("family", FAMILIES)
def test_text(family):
    def run(model, x):
        tokens = (x.detach().abs() * 10).long().clamp(max=49)
        mask = torch.ones_like(tokens).tril(5)
        result = model(tokens, attention_mask=mask, labels=tokens)
        (result.loss + loss_of(result.logits)).backward()
        return result.logits

    stock, planned = twins(language_model(family, 50))
    assert_steps_agree(stock, planned, run, shapes=[(4, 24), (4, 24), (3, 17)])
    assert replays(planned)


@pytest.mark.parametrize("name", [*VISION, *FAMILIES])
def test_budgets_hold_and_tighter_ones_take_no_more(name):
    if name in VISION:
        model, x, run = VISION[name][0](), torch.randn(8, *VISION[name][1][1:]), step
    else:
        model, x = language_model(name, 500), torch.randint(500, (16, 48))
        run = lambda model, x: model(x, labels=x).loss.backward()  # noqa: E731
    peaks = [peak_bytes(model, x, run)]
    for budget in (0.8, 0.55, "min"):
        found = peaks_and_warnings(abnkit.convert(model, budget=budget), [x] * 3, run)
        peaks.append(found[-1][0])
        assert max(peak for peak, _ in found) <= 1.03 * peaks[0]
        assert peaks[-1] <= 1.03 * peaks[-2]
    for share, peak in zip((0.8, 0.55), peaks[1:], strict=False):
        assert peak <= 1.03 * max(share * peaks[0], peaks[-1])


def test_faster_rcnn():
    def run(model, x):
        boxes = torch.tensor([[4.0, 6, 40, 50]], dtype=torch.float64)
        losses = model(list(x), [{"boxes": boxes, "labels": torch.tensor([1])}] * len(x))
        sum(losses.values()).backward()
        return losses

    detection = pytest.importorskip("torchvision.models.detection")
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    options = {"min_size": 64, "rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 4}
    stock, planned = twins(detection.FasterRCNN(backbone, 3, **options))
    assert_steps_agree(stock, planned, run, shapes=[(1, 3, 64, 64), (1, 3, 64, 64)])
    assert abnkit.summary(planned).plan.modules


def test_a_lightning_training_step(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Learner(lightning.LightningModule):
        def __init__(self, budget):
            super().__init__()
            torch.manual_seed(0)
            self.body, self.budget = stage().double(), budget

        def training_step(self, x):
            with abnkit.recompute(budget=self.budget) as self.block:
                return self.body(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    batches, learners = list(torch.randn(4, 1024, 64).double()), [Learner(None), Learner("5MiB")]
    quiet = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
    for learner in learners:
        lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(learner, iter(batches))
    assert_close(*(list(learner.parameters()) for learner in learners))
    assert abnkit.summary(learners[1].block).plan.measured_peak_bytes < 1.03 * 5 * 2**20


def test_plan_memory_knows_a_language_models_peak():
    model, tokens = language_model("Llama", 4000), torch.randint(4000, (2, 128))
    real = peak_bytes(model, tokens, lambda model, x: model(x, labels=x).loss.backward())
    tokens = tokens.to("meta")
    options = {"kwargs": {"labels": tokens}, "loss": lambda out: out.loss}
    frontier = abnkit.plan_memory(model.to("meta"), tokens, **options)
    assert frontier.stock_peak_bytes == pytest.approx(real, rel=0.15)
