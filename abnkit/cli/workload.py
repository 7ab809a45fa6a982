"""The arguments that name a workload in every command: which model, on which batch and loss."""

import argparse
import math
from contextlib import suppress
from pathlib import Path

from abnkit.cli.arguments import add_flag, add_out, listed_names, positive
from abnkit.lab.common.parameters import checked_device, one_of
from abnkit.lab.models.building import ACTIVATIONS, MODELS
from abnkit.lab.workload import Workload
from abnkit.lab.workload.arguments import batch_and_sample, read_model_args
from abnkit.lab.workload.description import STEREO, takes_batch


def add_workload_arguments(
    parser: argparse.ArgumentParser,
    batch: int | None = None,
    device: str = "cpu",
    *,
    synthetic: bool = False,
) -> None:
    """`batch` and `device` are the command's defaults. See `Workload` for `synthetic`."""
    parser.set_defaults(workload_defaults=(batch, synthetic))
    group = parser.add_argument_group("workload")
    add, function = group.add_argument, "MODULE:FUNCTION"
    names = ", ".join([*MODELS, *[STEREO] * synthetic])
    add("--model", required=synthetic, metavar="NAME", help=f"{names}, or package.module:factory")
    add(
        "--model-args",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="for the factory",
    )
    add("--activation", metavar="NAME", help=f"replaces nn.ReLU: {', '.join(ACTIVATIONS)}")
    add("--weights", type=Path, metavar="FILE", help="a checkpoint (default: random weights)")
    add("--classes", type=positive, metavar="N", help="the number of outputs, for the factory")
    add("--batch", type=positive, metavar="N", help=f"default: {batch or 'guessed'}")
    source = group.add_mutually_exclusive_group().add_argument
    source(
        "--inputs",
        metavar=function,
        help="returns a tensor, a list of images, a tuple of arguments or a dict of keywords; "
        "it is given batch and resolution if it takes them",
    )
    source(
        "--shape",
        nargs="+",
        default=[],
        metavar="CxHxW",
        help="of random input: one sample as 3x32x32, or the batch as 8 3 32 32",
    )
    default = "guessed from the first layer" if synthetic else 224
    add_flag(group, "resolution", type=positive, metavar="N", help=f"pixels (default: {default})")
    if synthetic:
        add("--input-scale", type=positive_number, default=1.0, help="multiplies random input")
    else:
        add("--images", type=Path, metavar="DIR", help="your photographs (default: three samples)")
    add("--loss", metavar=function, help="takes the model's output and returns one number")
    add("--channels-last", action="store_true", help="the memory format of model and input")
    add("--seed", type=natural, default=0, metavar="N", help="of weights and input (default: 0)")
    devices = "cpu or cuda[:N]" if synthetic else "cpu, cuda[:N] or meta"
    add("--device", default=device, help=f"{devices} (default: %(default)s)")
    add_out(parser)


def workload_from(options: argparse.Namespace, default_activation: str | None = None) -> Workload:
    """`default_activation` is for the default model only."""
    default_batch, synthetic = options.workload_defaults
    model = "resnet50" if options.model is None else options.model.strip()
    activation = options.activation or (default_activation if options.model is None else None)
    shape = options.shape
    if len(shape) == 1 and not synthetic:  # where "3,32,32" has always been one sample
        shape = [shape[0].replace(",", "x")]
    batch, sample = batch_and_sample(shape, options.batch, lone_is_sample=not synthetic)
    if batch is None and takes_batch(options.inputs):
        batch = default_batch
    on_meta = options.device.lower() == "meta" and not synthetic
    return Workload(
        model=model if ":" in model else model.lower(),
        model_args=read_model_args(options.model_args),
        activation=activation and one_of("activation", activation, ACTIVATIONS),
        weights=options.weights,
        classes=options.classes,
        images=None if synthetic else options.images,
        batch=batch,
        size=options.resolution,
        shape=sample,
        inputs=options.inputs,
        loss=options.loss,
        channels_last=options.channels_last,
        seed=options.seed,
        device="meta" if on_meta else checked_device(options.device),
        blocks=tuple(listed_names(getattr(options, "blocks", ()))),
        synthetic=synthetic,
        input_scale=options.input_scale if synthetic else 1.0,
    )


def add_blocks_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--blocks",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="names, patterns or classes of the modules that checkpoint and compile wrap",
    )


def add_memory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory", metavar="SIZE", help="for the largest batch (default: the GPU's, or 16GiB)"
    )


def natural(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected a whole number below 2**32, got {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
