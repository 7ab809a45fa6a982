"""Builds the autograd node in kernels/node, which serves every native backend."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from abnkit.jit import loader
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import KERNELS, BuildSpec

# -O1 is enough, since the node only dispatches, and its headers take long to optimise further.
NODE_SPEC = BuildSpec("abnkit_node", KERNELS, ("node",), ("-O1", "-fvisibility=hidden", "-DNDEBUG"))
PYTHON_OPS = torch.library.Library("abnkit_node", "IMPL")  # the node calls back into these


def node_for(namespace: str) -> Callable[..., Any] | None:
    """Returns the node's op `layer`, bound to a backend, or None if the node cannot be built."""
    if not _is_loaded():
        return None
    return partial(torch.ops.abnkit_node.layer.default, torch.ops.abnkit_node.attach(namespace))


@cache
def _is_loaded() -> bool:
    try:
        loader.load(NODE_SPEC)
    except BuildError as error:
        warnings.warn(
            f"abnkit's layers take more time on the host, because their C++ autograd node could "
            f"not be built or loaded: {error}. Results are the same.",
            stacklevel=1,
        )
        return False
    return True
