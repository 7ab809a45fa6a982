"""Find the first overflow or dtype mismatch in a step of your own model."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abnkit.cli.arguments import add_device_and_out, positive
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError

if TYPE_CHECKING:
    from abnkit.precision import PrecisionReport

_AS_BUILT = "as-built"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="package.module:factory, stereo, or a ResNet's name")
    add("--weights", type=Path, metavar="FILE", help="a state dict to load")
    batch = parser.add_mutually_exclusive_group()
    batch.add_argument(
        "--shape",
        type=positive,
        nargs="+",
        default=(),
        metavar="N",
        help="of the random input, batch first (default: guessed from the first layer)",
    )
    batch.add_argument(
        "--inputs",
        metavar="MODULE:FUNCTION",
        help="returns a real batch: a tensor, a tuple of arguments or a dict of keywords",
    )
    add("--input-scale", type=_size, default=1.0, help="multiplies the random input (default: 1)")
    add(
        "--loss",
        metavar="MODULE:FUNCTION",
        help="takes the output and returns the loss (default: a loss on random targets)",
    )
    add(
        "--policy",
        nargs="+",
        default=["O0", "O1", "O3"],
        help=f"O0, O1, O2, O3, O3-norms, or {_AS_BUILT} to cast nothing (default: O0 O1 O3)",
    )
    add("--dtype", default="float16", help="float16 (default) or bfloat16")
    add("--loss-scale", type=_size, help="default: 65536, or less if O0 shows that it overflows")
    add("--optimizer", default="sgd", help="sgd (default) or adam")
    add("--steps", type=positive, default=1, help="default: 1")
    add("--seed", type=int, default=0, help="default: 0")
    add_device_and_out(parser)


def run(options: argparse.Namespace) -> int:
    from abnkit.lab.common.measure import seeded
    from abnkit.lab.common.parameters import DTYPES, one_of
    from abnkit.lab.studies.traces import DEFAULT_LOSS_SCALE, trace_steps
    from abnkit.lab.workload.description import synthetic_workload
    from abnkit.precision import Policy

    known = [*Policy.LEVELS, _AS_BUILT]
    levels = sorted({one_of("policy", level, known) for level in options.policy}, key=known.index)
    dtype = DTYPES[one_of("dtype", options.dtype, ("float16", "bfloat16"))]
    optimizer = one_of("optimizer", options.optimizer, ("sgd", "adam"))
    if not 0 <= options.seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1:,}, got {options.seed}")
    with seeded(options.seed, options.device):
        workload = synthetic_workload(
            options.model,
            device=options.device,
            shape=tuple(options.shape),
            input_scale=options.input_scale,
            weights=options.weights,
            inputs=options.inputs,
            loss=options.loss,
        )
        shape = workload.stock.shape  # builds it, under the seed
    results.prepare_folder(options.out)

    print(f"{options.model} on an input of shape {shape}")
    reports, scale = {}, options.loss_scale or DEFAULT_LOSS_SCALE
    for level in levels:
        policy = None if level == _AS_BUILT else Policy(level, dtype)
        with seeded(options.seed, options.device):
            report = reports[level] = trace_steps(
                workload, policy, steps=options.steps, optimizer=optimizer, loss_scale=scale
            )
        print(f"\n== {policy or level} ==\n{report}", flush=True)
        if options.loss_scale is None and report.safe_loss_scales is not None:
            # Half the limit leaves room for what rounding to 16 bits changes.
            scale = min(scale, report.safe_loss_scales[1] / 2)
    print("\nWrote", " and ".join(map(str, _save(reports, options))))
    return 0


def _size(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")


def _save(reports: dict[str, "PrecisionReport"], options: argparse.Namespace) -> list[Path]:
    settings = {
        name: value if isinstance(value, list | tuple | int | float | None) else str(value)
        for name, value in vars(options).items()
        if name not in ("out", "run")
    }
    content: dict[str, Any] = {
        "settings": settings,
        "environment": results.environment(options.device),
        "traces": {
            level: {
                "findings": [finding.row() for finding in report.findings],
                "safe_loss_scales": report.safe_loss_scales,
                "rows": report.rows(),
            }
            for level, report in reports.items()
        },
    }
    return results.save_report(next(iter(reports.values())), content, options.out, "trace")
