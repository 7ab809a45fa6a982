"""Makes autocast on a CPU follow CUDA's op lists, so that a CPU can stand in for a GPU.

The lists are read from the header that PyTorch compiled them from. The casts are registered with
the dispatcher, as autocast's own are, so they also reach the ops inside `cross_entropy` or
attention.
"""

import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from abnkit.precision import _private as private

AutocastLists = Literal["cpu", "cuda"]

_HEADER = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
_MACROS = {
    "LOWER_PRECISION_FP": "16 bits",
    "FP32": "float32",
    "FP32_SET_OPT_DTYPE": "float32 result",
    "DIFFERENT_REDISPATCH_SIGNATURE": "float32",
    "PROMOTE": "widest",
}
# The header leaves these ops out. The CPU's RNN kernel is treated like cuDNN's.
_UNLISTED = {"binary_cross_entropy": "refused", "mkldnn_rnn_layer": "16 bits"}
if hasattr(torch.ops.aten, "linalg_matrix_sqrth"):  # It is new in torch 2.14.
    _UNLISTED["linalg_matrix_sqrth"] = "float32"
# A GPU runs these in their input's dtype, for which the CPU has no kernel in some torch versions.
_NO_16_BIT_KERNEL = ("avg_pool3d", "trace")

_lock, _users, _registered = threading.Lock(), 0, ExitStack()


@contextmanager
def following_lists(lists: AutocastLists) -> Iterator[None]:
    """Makes the whole process follow these autocast lists until the block ends."""
    global _users
    if lists not in ("cpu", "cuda"):
        raise ValueError(f'autocast_lists must be "cpu" or "cuda", got {lists!r}')
    if lists == "cpu":
        yield
        return
    with _lock:
        if _users == 0:
            _register(cuda_rules())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _registered.close()


def lists_for(model: nn.Module) -> AutocastLists:
    """Returns the lists that autocast now follows on the model's device."""
    return "cuda" if _users or any(p.is_cuda for p in model.parameters()) else "cpu"


def describe_lists(lists: str) -> str:
    which = "CUDA's op lists" if lists == "cuda" else "the CPU's op lists, which are not a GPU's"
    return f"Any autocast followed {which}."


@cache
def cuda_rules() -> dict[str, str]:
    """Returns CUDA's autocast rule for each op, by a name such as "pow.Tensor_Scalar"."""
    text, rules = _HEADER.read_text().replace("\\\n", " "), dict(_UNLISTED)
    for macro, rule in _MACROS.items():
        (body,) = re.findall(rf"#define AT_FORALL_{macro}\(_\)(.*)", text)
        names = re.findall(r'"([\w.]+)"', body) or re.findall(r"\b_\(([\w, ]+)\)", body)
        rules |= {re.sub(", *", ".", name): rule for name in names}
    return rules


def _register(rules: dict[str, str]) -> None:
    library = _registered.enter_context(private.scoped_library("aten", "IMPL"))
    cpus = private.autocast_ops("CPU")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in cpus | rules.keys():
            rule = "rounded" if name in _NO_16_BIT_KERNEL else rules.get(name)
            if rule == "16 bits" and name in cpus:
                continue  # The CPU has the same rule, and its own kernel caches the cast weights.
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernel = torch.library.fallthrough_kernel if rule is None else partial(_run, op, rule)
            library.impl(name, kernel, "AutocastCPU")


def _run(op: Any, rule: str, /, *args: Any, **kwargs: Any) -> Any:
    if rule == "refused":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast "
            "on a GPU, in float16 or bfloat16. Use binary_cross_entropy_with_logits."
        )
    dtype = torch.get_autocast_dtype("cpu")
    with private.below_cpu_autocast():
        if rule == "float32 result":
            names = [argument.name for argument in private.schema_of(op).arguments]
            kwargs = dict(zip(names[1:], args[1:], strict=False)) | kwargs
            if _is_eligible(args[0]) and kwargs.get("dtype") is None:
                kwargs["dtype"] = torch.float32
            return op(args[0], **kwargs)
        given = [x.dtype for x in private.tree_leaves((args, kwargs)) if _is_eligible(x)]
        if rule in ("float32", "rounded") or (rule == "widest" and torch.float32 in given):
            dtype = torch.float32
        args, kwargs = private.tree_map(
            lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs)
        )
        result = op(*args, **kwargs)
        return result.to(given[0]) if rule == "rounded" and given else result


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and value.is_cpu and value.dtype != torch.float64
