"""The arguments that `compare` and `memory` share: which model, on which input."""

import argparse
import re
from pathlib import Path

from abnkit.cli.arguments import add_out, positive
from abnkit.lab.common.parameters import checked_device, one_of
from abnkit.lab.models.building import ACTIVATIONS, MODELS
from abnkit.lab.workload import Workload


def add_workload_arguments(parser: argparse.ArgumentParser, batch: int, device: str) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME", help=f"{', '.join(MODELS)}, or package.module:factory")
    add("--activation", metavar="NAME", help=f"replaces nn.ReLU: {', '.join(ACTIVATIONS)}")
    add("--weights", type=Path, metavar="FILE", help="a state dict (default: random weights)")
    add("--classes", type=positive, metavar="N", help="the number of outputs, for the factory")
    add("--images", type=Path, metavar="DIR", help="your photographs (default: three samples)")
    add("--batch", type=positive, default=batch, metavar="N", help="default: %(default)s")
    sample = parser.add_mutually_exclusive_group().add_argument
    sample("--size", type=positive, default=224, metavar="N", help="in pixels (default: 224)")
    sample("--shape", type=_shape, metavar="CxHxW", help="of one random sample, as 1x28x28")
    add("--channels-last", action="store_true", help="the memory format of model and input")
    add("--memory", metavar="SIZE", help="for the largest batch (default: the GPU's, or 16GiB)")
    add("--seed", type=natural, default=0, metavar="N", help="of weights and crops (default: 0)")
    add("--device", default=device, help="cpu, cuda[:N] or meta (default: %(default)s)")
    add_out(parser)


def workload_from(options: argparse.Namespace, default_activation: str | None = None) -> Workload:
    """`default_activation` is for the default model only."""
    model = "resnet50" if options.model is None else options.model.strip()
    activation = options.activation or (default_activation if options.model is None else None)
    return Workload(
        model=model if ":" in model else model.lower(),
        activation=activation and one_of("activation", activation, ACTIVATIONS),
        weights=options.weights,
        classes=options.classes,
        images=options.images,
        batch=options.batch,
        size=options.size,
        shape=options.shape,
        channels_last=options.channels_last,
        seed=options.seed,
        device="meta" if options.device.lower() == "meta" else checked_device(options.device),
    )


def natural(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2**32, got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(positive(part.strip()) for part in re.split("[xX,]", text))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected a shape like 3x32x32, got {text!r}") from None
