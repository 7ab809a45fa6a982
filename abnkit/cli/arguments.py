"""Arguments that several commands take."""

import argparse
from pathlib import Path

import torch


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _device(text: str) -> torch.device:
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    name = "cuda:0" if text == "cuda" else text
    if name not in usable:
        raise argparse.ArgumentTypeError(f"{text!r} is not available; there is {', '.join(usable)}")
    return torch.device(name)


def add_device_and_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (default) or cuda[:N]")
    add_out(parser)


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("abnkit-results"),
        metavar="DIR",
        help="where to write the results (default: %(default)s)",
    )
