"""Traces training steps of a subject under one precision policy."""

import copy
from contextlib import nullcontext

import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.workload.subjects import OPTIMIZERS, Subject, describe
from abnkit.precision import Policy, PrecisionReport, trace_precision
from abnkit.precision.casting import cast_floats

DEFAULT_LOSS_SCALE = 2.0**16


def trace_steps(
    subject: Subject,
    policy: Policy | None,
    device: torch.device,
    *,
    steps: int = 1,
    optimizer: str = "sgd",
    loss_scale: float = DEFAULT_LOSS_SCALE,
) -> PrecisionReport:
    """Trains a copy of the model, then runs it in eval mode. With no policy, it is not cast."""
    subject = subject.with_model(model := copy.deepcopy(subject.model))
    if policy is not None:
        policy.prepare(model)
    elif dtypes := [p.dtype for p in model.parameters() if p.is_floating_point()]:
        args, kwargs = cast_floats((subject.args, dict(subject.kwargs)), dtypes[0])
        subject = Subject(model, args, kwargs, subject.loss)
    stepper = None
    if trained := [p for p in model.parameters() if p.requires_grad]:
        stepping = OPTIMIZERS[optimizer](trained)
        stepper = (policy or Policy("O0")).stepper(stepping, loss_scale=loss_scale)

    try:
        with trace_precision(model) as report:
            for _ in range(steps):
                with policy.context(device) if policy else nullcontext():
                    loss = subject.loss(subject.output())
                if stepper is not None:
                    stepper.backward(loss)
                    stepper.step()
            # Some mismatches show only here. Its ranges, by statistics of one step, would mislead.
            if policy is None or policy.level != "O0":
                model.eval()
                with torch.no_grad(), policy.context(device) if policy else nullcontext():
                    subject.output()
    except InputError:
        raise
    except Exception as error:
        if not any(finding.error for finding in report.findings):
            raise InputError(
                f"the model failed on an input of shape {subject.shape}, and not over a dtype: "
                f"{describe(error)}. Give its input with --shape or --inputs"
            ) from error
    return report
