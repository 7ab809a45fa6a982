"""Marks each norm's output, so that a converted model saves memory under `torch.compile`.

joint_graph.py acts on the marks and removes them. So a mark runs only under another backend.
"""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat._private import add_joint_graph_pass, runs_while_tracing
from abnkit.remat.joint_graph import rebuild_in_backward

_NO_SAVING = (
    "This converted model saves no memory as it is compiled: that needs torch.compile's default "
    "backend, Inductor, with its pattern matcher on. Results are right."
)


def rebuildable(out: Any, x: Any) -> Any:
    """Tells the compiler to recompute `out` in backward from the norm's input `x`."""
    if type(out) is not Tensor or type(x) is not Tensor or not out.requires_grad:
        return out
    if plain_ops_needed() or not torch.is_grad_enabled():
        return out
    _prepare_compiler()
    return torch.ops.abnkit.rebuildable(out, x.detach())


@runs_while_tracing
def warn_in_compiled_code(message: str) -> None:
    _warn_once(message)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@runs_while_tracing
def _prepare_compiler() -> None:
    add_joint_graph_pass(torch.ops.abnkit.rebuildable.default, rebuild_in_backward)


def _unremoved_mark(out: Tensor, x: Tensor) -> Tensor:
    _warn_once(_NO_SAVING)
    return out.clone()


_library = torch.library.Library("abnkit", "FRAGMENT")
_library.define("rebuildable(Tensor out, Tensor x) -> Tensor")
_library.impl("rebuildable", _unremoved_mark, "CompositeExplicitAutograd")
torch.library.register_fake("abnkit::rebuildable", lambda out, x: out.clone(), lib=_library)
torch.library.register_autograd("abnkit::rebuildable", lambda _, grad: (grad, None), lib=_library)

# This op copies `small`. It takes `gradient` only so that the compiler cannot run it earlier.
_library.define("after(Tensor small, Tensor gradient) -> Tensor")
_library.impl("after", lambda small, gradient: small.clone(), "CompositeExplicitAutograd")
torch.library.register_fake("abnkit::after", lambda small, gradient: small.clone(), lib=_library)
