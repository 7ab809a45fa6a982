"""Checks an overflow that a float32 step predicts, by running that one module in float16.

A float32 trace cannot show a cast to float32, as in the norms of T5 and Llama, nor tell that an
infinity would do no harm, as in the tanh of GPT-2's activation.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.precision._private import without_modes
from abnkit.precision.stand_ins import RandomState, StandIns, attributes_of, snapshot, standing_in
from abnkit.precision.trace.ranges import FLOAT16_MAX
from abnkit.precision.trees import tensors_of


def works_in_float16(
    module: nn.Module, batch: Any, result: Any, tracing: Callable[..., Any]
) -> bool:
    """Tells whether the module's result fits, and a trace of it in float16 finds no fault."""
    given = [x for x in tensors_of(batch) if x.dtype == torch.float32]
    halves = StandIns(lambda x: x.half() if x.dtype == torch.float32 else x.clone())
    with without_modes(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        own = (*tensors_of(result), *module.parameters(), *module.buffers())
        if not given or not all(map(_fits, own)):
            return False
        # An input that is too large is the fault of the module that made it.
        halves.update({id(x): x.clamp(-FLOAT16_MAX, FLOAT16_MAX).half() for x in given})
        try:
            with (
                RandomState.now(given[0].device).applied(given[0].device),
                standing_in(attributes_of(module), halves),
            ):
                args, kwargs = snapshot(batch, halves.of)
                with tracing(module) as tracer:
                    module.forward(*args, **kwargs)
        except Exception:  # a module that refuses float16 does not work in it
            return False
    return tracer.report.first is None


def _fits(tensor: Tensor) -> bool:
    """Tells whether float16 holds the values. A mask of -inf or finfo.min follows the dtype."""
    return tensor.dtype != torch.float32 or bool(
        (tensor.half().isfinite() | (tensor < -3e38)).all()
    )
