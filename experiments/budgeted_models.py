"""Measures the peaks that budgets reach on other people's models, by the allocator's count.

--compiled gives that of a converted ResNet-50 under torch.compile instead, and --depths the time
that planning takes as a network grows.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from monai.networks.nets import BasicUNet
from torch import nn
from torchvision.models import get_model
from torchvision.models.resnet import Bottleneck, ResNet

import abnkit
from abnkit.lab.bench.steps import profiled
from abnkit.lab.common import results
from abnkit.memory.trees import tensors_in
from abnkit.remat.search import quickest
from abnkit.reports.report import text_table
from abnkit.rewrite.budgeting import planner_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Case = tuple[nn.Module, Callable[[], Any]]  # a model, and a call of it


def images(model: nn.Module, *shape: int) -> Case:
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = torch.randn(shape).contiguous(memory_format=layout)
    return model.to(DEVICE, memory_format=layout), partial(model, x.to(DEVICE))


def bert() -> Case:
    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    tokens = torch.randint(1000, (4, 256), device=DEVICE)
    return model.to(DEVICE), lambda: model(tokens, labels=tokens[:, 0] % 2).loss


def faster_rcnn() -> Case:
    """Builds the detector with frozen norms, as it has when it is built with weights."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=5)
    for block in backbone.modules():
        if isinstance(block, Bottleneck):
            block.bn3.weight.fill_(0.2)  # with no statistics, activations would grow without end
    model = FasterRCNN(backbone, 91, min_size=512, box_batch_size_per_image=128).to(DEVICE)
    boxes = torch.tensor([[30.0, 40, 200, 300], [250, 100, 480, 400]], device=DEVICE)
    target = {"boxes": boxes, "labels": torch.tensor([1, 2], device=DEVICE)}
    return model, partial(model, list(torch.rand(2, 3, 512, 512, device=DEVICE)), [target] * 2)


CASES: dict[str, Callable[[], Case]] = {
    "ViT-B/16": lambda: images(get_model("vit_b_16"), 4, 3, 224, 224),
    "BERT": bert,
    "Faster R-CNN": faster_rcnn,
    "3-D U-Net": lambda: images(BasicUNet(), 1, 1, 64, 64, 64),
}


def peak(call: Callable[[], Any]) -> int:
    def step() -> None:
        sum(out.square().mean() for out in tensors_in(call())).backward()

    return profiled(step, DEVICE)["peak_bytes"]


def with_gradients(case: Case) -> Case:
    for parameter in case[0].parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    return case


def budget_row(name: str, budgets: list[str]) -> dict[str, Any]:
    """Gives each budget's peak as a share of stock's, for the higher of the first two steps."""
    model, call = with_gradients(CASES[name]())
    stock = peak(call)
    row = {"model": name, "stock MiB": round(stock / 2**20)}
    for budget in budgets:
        abnkit.convert(model, budget=budget)
        row[f"budget={budget}"] = round(max(peak(call), peak(call)) / stock, 2)
    return row


def compiled_row() -> dict[str, Any]:
    model, call = with_gradients(images(get_model("resnet50"), 16, 3, 224, 224))
    stock = peak(call)
    abnkit.convert(model).compile(fullgraph=True)
    call().sum().backward()
    return {"model": "ResNet-50", "stock MiB": round(stock / 2**20), "peak": peak(call) / stock}


def depth_row(times: int) -> dict[str, Any]:
    """Times the search alone, for a ResNet-50 with `times` as many blocks in each stage."""
    with torch.device("meta"):
        model = ResNet(Bottleneck, [times * count for count in (3, 4, 6, 3)])
        x = torch.empty(256, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    abnkit.convert(model.to(memory_format=torch.channels_last), budget=1)(x)
    graph, row = planner_of(model).plans[0].graph, {"blocks": 16 * times}
    for label, share in (("0.3", 0.3), ("min", 0)):
        started = time.process_time()
        found = quickest(graph, share * graph.stock_peak)
        row[f"seconds for {label}"] = round(time.process_time() - started, 2)
    return row | {"least peak": round(found.peak / graph.stock_peak, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--budgets", nargs="+", default=["0.5", "min"])
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--depths", nargs="+", type=int, metavar="TIMES")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the rows as JSON")
    options = parser.parse_args()
    if options.depths and min(options.depths) < 1:
        parser.error("--depths must be at least 1")

    torch.manual_seed(0)
    if options.compiled:
        rows = [compiled_row()]
    elif options.depths:
        rows = [*map(depth_row, options.depths)]
    else:
        rows = [budget_row(name, options.budgets) for name in options.models]
    print(text_table(rows))
    if options.out:
        results.write_json(options.out, "budgeted_models", {"rows": rows})


if __name__ == "__main__":
    main()
