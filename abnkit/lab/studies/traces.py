"""Traces training steps of a workload under one precision policy."""

from contextlib import nullcontext
from dataclasses import replace

import torch

from abnkit.lab.common.errors import InputError, first_line
from abnkit.lab.workload import Workload
from abnkit.memory.step import OPTIMIZERS
from abnkit.precision import Policy, PrecisionReport, trace_precision
from abnkit.precision.autocast_lists import AutocastLists
from abnkit.precision.casting import cast_floats

DEFAULT_LOSS_SCALE = 2.0**16


def trace_steps(
    workload: Workload,
    policy: Policy | None,
    *,
    steps: int = 1,
    optimizer: str = "sgd",
    loss_scale: float = DEFAULT_LOSS_SCALE,
    autocast_lists: AutocastLists = "cpu",
) -> PrecisionReport:
    """Trains a copy of the model, then runs it in eval mode. With no policy, it is not cast."""
    step = workload.step("stock")
    model, device = step.model, torch.device(workload.device)
    if policy is not None:
        policy.prepare(model)
    elif dtypes := [p.dtype for p in model.parameters() if p.is_floating_point()]:
        inputs, kwargs = cast_floats((step.inputs, dict(step.kwargs)), dtypes[0])
        step = replace(step, inputs=inputs, kwargs=kwargs)
    stepper = None
    if trained := [p for p in model.parameters() if p.requires_grad]:
        stepping = OPTIMIZERS[optimizer](trained)
        stepper = (policy or Policy("O0")).stepper(stepping, loss_scale=loss_scale)

    try:
        with trace_precision(model, autocast_lists=autocast_lists) as report:
            for _ in range(steps):
                with policy.context(device) if policy else nullcontext():
                    loss = step.loss(step.output())
                if stepper is not None:
                    stepper.backward(loss)
                    stepper.step()
            # Some dtype mismatches show only in eval mode. O0 skips it, because its value ranges
            # would be misleading after so few updates of the running statistics.
            if policy is None or policy.level != "O0":
                model.eval()
                with torch.no_grad(), policy.context(device) if policy else nullcontext():
                    step.output()
    except InputError:
        raise
    except Exception as error:
        if not any(finding.error for finding in report.findings):
            raise InputError(
                f"the model failed on an input of shape {step.shape}, for a reason other than a "
                f"dtype: {first_line(error)}. Give its input with --shape or --inputs"
            ) from error
    return report
