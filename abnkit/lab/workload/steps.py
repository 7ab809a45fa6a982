"""Names the precisions of a workload's `Step`, and trains it."""

from collections.abc import Callable
from typing import Literal, get_args

import torch

from abnkit.memory.step import OPTIMIZERS, Precision, Step
from abnkit.precision import Policy

Dtype = Literal["float32", "float16", "bfloat16"]
DTYPES = get_args(Dtype)
Level = Literal["O0", "O1", "O2", "O3", "O3-norms"]


def precision_named(dtype: str) -> Precision:
    """Returns autocast for a 16-bit dtype, and None for float32."""
    return None if dtype == "float32" else Policy("O1", getattr(torch, dtype))


def with_fresh_inputs(step: Step) -> Step:
    """Copies the inputs, so that the model may overwrite them and no gradient adds up in them."""
    return step.map_inputs(lambda x: x.detach().requires_grad_(x.requires_grad).clone())


def trainer(step: Step) -> Callable[[], None]:
    """Returns a function that changes the model by one step of SGD."""
    optimizer = OPTIMIZERS["sgd"]([p for p in step.model.parameters() if p.requires_grad], lr=1e-3)
    # The loss scale starts low, because a step that overflows is skipped and would look quick.
    stepper = (step.policy or Policy("O0")).stepper(optimizer, loss_scale=64)

    def train() -> None:
        stepper.backward(with_fresh_inputs(step).forward())
        stepper.step()

    return train
