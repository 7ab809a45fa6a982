"""Runs the threads of `nn.DataParallel` on a machine that may have no GPU."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.nn.parallel import parallel_apply


def in_stock_threads(functions, inputs):
    stand_ins = {
        "is_available": lambda: True,
        "current_accelerator": lambda **_: torch.device("cpu"),
        "current_stream": lambda _: nullcontext(),
        "device_index": lambda _: nullcontext(),
    }
    with mock.patch.multiple(torch.accelerator, **stand_ins):
        return parallel_apply(functions, inputs, devices=range(len(functions)))
