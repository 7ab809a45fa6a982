"""Other people's models, in small sizes."""

import pytest
import torch

import abnkit
from tests.remat.budget.models import assert_steps_agree, loss_of, replays, twins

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


def unet_3d():
    return pytest.importorskip("monai.networks.nets").UNet(
        3, 3, 2, (4, 8, 8), (2, 2), num_res_units=2
    )


IMAGES = (2, 3, 32, 32)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        pytest.param(
            lambda: torchvision_model("efficientnet_b0"), (4, 3, 48, 48), id="efficientnet"
        ),
        pytest.param(vit, IMAGES, id="vit"),
        pytest.param(
            lambda: timm_model("test_convnext", drop_path_rate=0.3), IMAGES, id="convnext"
        ),
        pytest.param(lambda: timm_model("test_nfnet"), IMAGES, id="nfnet"),
        pytest.param(unet_3d, (2, 3, 8, 8, 8), id="3-D U-Net"),
    ],
)
def test_vision(make, shape):
    stock, planned = twins(make())
    assert_steps_agree(stock, planned, shapes=[shape] * 2)
    assert replays(planned)


@pytest.mark.parametrize("family", ["Bert", "Llama", "GPT2"])
def test_text(family):
    def run(model, x):
        tokens = (x.detach().abs() * 10).long().clamp(max=49)
        mask = torch.ones_like(tokens).tril(5)
        result = model(tokens, attention_mask=mask, labels=tokens)
        (result.loss + loss_of(result.logits)).backward()
        return result.logits

    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=32)
    stock, planned = twins(transformers.AutoModelForCausalLM.from_config(config).train())
    assert_steps_agree(stock, planned, run, shapes=[(4, 24), (4, 24), (3, 17)])
    assert replays(planned)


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
