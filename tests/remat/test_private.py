"""Fails when PyTorch changes something that abnkit/remat/_private.py relies on.

test_compiled.py covers its hold on Inductor, tests/sync/test_budget.py that on FSDP, and
tests/engine/test_other_machinery.py that on higher-order ops.
"""

import torch

from abnkit.remat import _private as private


def test_runs_while_tracing_is_assume_constant_result():
    ours = private.runs_while_tracing(lambda: None)
    assert vars(ours) == vars(torch.compiler.assume_constant_result(lambda: None))
