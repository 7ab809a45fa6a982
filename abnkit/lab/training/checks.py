"""Refuses a run that cannot work, before its first step."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.training.loop import BatchSource
from abnkit.lab.training.placement import Placement
from abnkit.nn import ABN

_OWN_METHODS = ("inplace", "recompute", "recompute8", "planned")
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, ABN)


def check_placement(placement: Placement, method: str, sync: bool, batch: int) -> None:
    if batch < placement.ranks:
        raise InputError(
            f"batch counts the samples of all ranks: {batch} is too few for {placement.ranks} ranks"
        )
    replicas = len(placement.devices) > 1
    # Both methods bind forward to the original module, which every replica would then run.
    if replicas and method in ("checkpoint", "compile"):
        raise InputError(f"{method} does not run on replicas. Start its ranks with torchrun")
    stock_sync = sync and placement.ranks > 1 and method not in _OWN_METHODS
    if stock_sync and (replicas or placement.device.type == "cpu"):
        raise InputError(
            f"sync with the method {method} is nn.SyncBatchNorm, which works only on GPUs under "
            f"torchrun. Use one of the methods {', '.join(_OWN_METHODS)}"
        )


@torch.no_grad()
def check_fit(model: nn.Module, name: str, source: BatchSource, least_batch: int) -> None:
    """Runs two images through the model, in eval mode so that it learns nothing from them.

    `least_batch` is the fewest samples that a norm will take its statistics from.
    """
    images, _ = source.batch(source.data.train, source.train_indices[:2])
    values: list[int] = []  # the size of one sample's channel, at each call of a norm
    try:
        with ExitStack() as hooks:
            for norm in (module for module in model.modules() if isinstance(module, _NORMS)):
                note = norm.register_forward_hook(
                    lambda *call: values.append(call[2][0, 0].numel())
                )
                hooks.enter_context(note)
            output = model.eval()(images.contiguous())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} fails on images of shape {tuple(images.shape)}: {type(error).__name__}: "
            f"{error}. If it needs another size, set resolution"
        ) from error
    model.train()
    if least_batch * min(values, default=2) == 1:
        raise InputError(
            f"a norm of {name} would see one value for each channel, which has no variance. "
            "Raise batch or resolution, or with several ranks set sync"
        )
    logits = getattr(output, "logits", output)
    got = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    wanted = len(images), source.data.classes
    if isinstance(got, str) or len(got) != 2 or got[0] != wanted[0] or got[1] < wanted[1]:
        raise InputError(
            f"{name} must return a score for each image and class, shape {wanted}, but gave {got}"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{name} has no parameter to train")
