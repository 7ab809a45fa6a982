"""Find the first overflow or dtype mismatch in a step of your own model."""

import argparse
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from abnkit.cli.arguments import add_flag, flag_of, listed_names, positive
from abnkit.cli.output import print_written
from abnkit.cli.workload import add_workload_arguments, workload_from
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import seeded
from abnkit.lab.common.parameters import DTYPES, one_of
from abnkit.lab.studies.traces import DEFAULT_LOSS_SCALE, trace_steps
from abnkit.lab.workload import Workload
from abnkit.lab.workload.parameters import workload_parameters
from abnkit.precision import Policy, PrecisionReport
from abnkit.precision.monitor.bundles import BundleError, load_bundle, trace_bundle

_AS_BUILT = "as-built"
_SET_BY_A_BUNDLE = (
    *("weights", "inputs", "batch", "input_scale", "loss"),
    *("policy", "dtype", "loss_scale", "optimizer", "steps"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, synthetic=True)
    add = parser.add_argument
    add(
        "--bundle",
        type=Path,
        metavar="FILE",
        help="a file that monitor_precision saved at a fault; replays that step",
    )
    add_flag(
        parser,
        "policy",
        nargs="+",
        default=["O0", "O1", "O3"],
        help=f"O0 to O3, O3-norms, or {_AS_BUILT} to cast only the input (default: O0 O1 O3)",
    )
    add("--dtype", default="float16", help="the policies' dtype: float16 (default) or bfloat16")
    add(
        "--autocast-lists",
        type=str.lower,
        choices=("cuda", "cpu"),
        help="whose autocast rules a CPU follows (default: cuda, or those in the bundle)",
    )
    add(
        "--loss-scale",
        type=_positive_number,
        help="multiplies the loss (default: 65536, or less if O0 shows that it would overflow)",
    )
    add("--optimizer", default="sgd", help="sgd (default) or adam")
    add("--steps", type=positive, default=1, help="the number of training steps (default: 1)")


def _positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def run(options: argparse.Namespace) -> int:
    workload = workload_from(options)
    device = torch.device(workload.device)
    trace = _trace_policies if options.bundle is None else _trace_bundle
    reports = trace(workload, device, options)
    print()
    print_written(_save(reports, workload, options))
    return 0


def _trace_bundle(
    workload: Workload, device: torch.device, options: argparse.Namespace
) -> dict[str, PrecisionReport]:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    for name in _SET_BY_A_BUNDLE:
        if vars(options).get(name, default := parser.get_default(name)) != default:
            raise InputError(f"{flag_of(name)} cannot be combined with --bundle, which sets it")
    try:
        bundle = load_bundle(options.bundle)
        report = trace_bundle(bundle, workload.stock.model, device, options.autocast_lists)
    except BundleError as error:
        raise InputError(str(error)) from error
    results.prepare_folder(options.out)
    print(f"== In the run ==\n{bundle['finding']}\n\n== Replayed on {device} ==\n{report}")
    return {"bundle": report}


def _trace_policies(
    workload: Workload, device: torch.device, options: argparse.Namespace
) -> dict[str, PrecisionReport]:
    known = [*Policy.LEVELS, _AS_BUILT]
    levels = {one_of("policy", level, known) for level in listed_names(options.policy)}
    hint = ". For tf32 and float8, use `abnkit overflow compare-precision`"
    dtype = DTYPES[one_of("dtype", options.dtype, ("float16", "bfloat16"), otherwise=hint)]
    optimizer = one_of("optimizer", options.optimizer, ("sgd", "adam"))
    with seeded(workload.seed or 0, device):
        shape = workload.stock.shape  # This builds the model, so it needs the seed.
    results.prepare_folder(options.out)

    print(f"{options.model} on an input of shape {shape}")
    reports, scale = {}, options.loss_scale or DEFAULT_LOSS_SCALE
    for level in sorted(levels, key=known.index):
        policy = None if level == _AS_BUILT else Policy(level, dtype)
        with seeded(workload.seed or 0, device):
            report = reports[level] = trace_steps(
                workload,
                policy,
                steps=options.steps,
                optimizer=optimizer,
                loss_scale=scale,
                autocast_lists=options.autocast_lists or "cuda",
            )
        print(f"\n== {policy or level} ==\n{report}", flush=True)
        if options.loss_scale is None and report.safe_loss_scales is not None:
            # Half the limit leaves room for what rounding to 16 bits changes.
            scale = min(scale, report.safe_loss_scales[1] / 2)
    return reports


def _save(
    reports: dict[str, PrecisionReport], workload: Workload, options: argparse.Namespace
) -> list[Path]:
    fields = asdict(workload) | {"resolution": workload.size}
    settings = vars(options) | {name: fields[name] for name in workload_parameters(True)}
    for name in ("out", "run", "workload_defaults"):
        settings.pop(name, None)
    content: dict[str, Any] = {
        "settings": settings,
        "environment": results.environment(torch.device(workload.device)),
        "traces": {
            level: {
                "findings": [finding.row() for finding in report.findings],
                "harmless": [finding.row() for finding in report.harmless],
                "scaler_skips": [finding.row() for finding in report.scaler_skips],
                "autocast_lists": report.autocast_lists,
                "safe_loss_scales": report.safe_loss_scales,
                "rows": report.rows(),
            }
            for level, report in reports.items()
        },
    }
    return results.save_report(next(iter(reports.values())), content, options.out, "trace")
