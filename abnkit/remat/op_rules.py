"""What each op writes, and how its results can be made again. An op that is not listed cannot."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.group_reference import as_table
from abnkit.remat._private import schema_of

aten = torch.ops.aten


class Owned(NamedTuple):
    """An argument that a rule has made for the replay alone."""

    tensor: Tensor


class Remake(NamedTuple):
    """`op(*args, **kwargs)`, or the item of that at `position`, gives `tensor` again."""

    tensor: Tensor
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any] = {}  # noqa: RUF012
    position: int | None = None
    in_place: bool = False  # it writes to its first argument
    approximates: bool = False  # backward reads this, while replays read the exact value
    activation: int | None = None  # of a fused norm, whose input is its first argument


Remaker = Callable[[Any, Sequence[Any], dict[str, Any], Any], list[Remake]]


class Rule(NamedTuple):
    name: str
    remake: Remaker | None = None
    writes: tuple[tuple[int, str], ...] = ()  # the position and name of each argument
    fills: bool = False  # it writes every value of those, and reads none
    exposes: bool = False  # its arguments and results may be written at any later time
    is_blank: bool = False  # its result holds nothing yet, and an extension may fill it
    relabels: bool = False  # it changes a tensor's shape in place, which counts as a version
    needs_grad_mode: bool = True


def _again(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    if isinstance(result, Tensor):
        return [Remake(result, op, args, kwargs)]
    least = result[0].nbytes // 16  # statistics are not worth a replay of their own
    return [
        Remake(tensor, op, args, kwargs, position)
        for position, tensor in enumerate(result)
        if isinstance(tensor, Tensor) and tensor.nbytes > least
    ]


def _in_place(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    return [Remake(args[0], op, args, kwargs, in_place=True)]


def _batch_norm(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    without_statistics = (*args[:3], None, None, *args[5:])
    return [Remake(result[0], op, without_statistics if args[5] else args, kwargs, 0)]


def _attention(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    position = [argument.name for argument in schema_of(op).arguments].index("dropout_p")
    dropout = args[position] if position < len(args) else kwargs.get("dropout_p", 0)
    return [] if dropout else [Remake(result[0], op, args, kwargs, 0)]


# Random ops keep a byte for each value. A generator's state would be smaller, but another thread
# may draw from it, and a CUDA graph cannot read it.
def _dropout(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    (x, chance, training), (out, mask) = args, result
    if training is False or not 0 < chance < 1:
        return []
    return [Remake(out, aten.native_dropout_backward.default, (x, mask, 1 / (1 - chance)))]


def _bernoulli(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    if result.element_size() == 1:
        return []
    return [Remake(result, aten._to_copy.default, (Owned(result.bool()),), {"dtype": result.dtype})]


def _beside(op: Any, name: str) -> Any:
    """Another op of the same backend."""
    return getattr(getattr(torch.ops, op.namespace), name).default


def _fused_norm(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    (x, residual), out, activation = args[:2], args[5], args[13:15]
    operands = x, residual, result[0], *activation
    rebuilt = Remake(out, _beside(op, "rebuild"), operands, activation=activation[0])
    if 8 not in args[17:]:  # `bits`, which is left out where it is 0
        return [rebuilt]
    table, scales, codes = result
    packed = codes, residual, table, scales, *activation, out.dtype
    return [
        rebuilt,
        Remake(codes, _beside(op, "pack"), operands, position=1),
        Remake(out, _beside(op, "unpack"), packed, approximates=True),
    ]


def _fused_group(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Remake]:
    (out, *tables), activation = result, args[7:9]
    if out is None:
        return []
    operands = *args[:2], *tables, *activation
    return [Remake(out, _beside(op, "group_rebuild"), operands, activation=activation[0])]


def _packed_group(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> list[Remake]:
    (_, residual, _, affine, *activation), (out, codes, scales) = args, result
    packed = codes, residual, Owned(as_table(affine)), scales, *activation, out.dtype
    return [
        Remake(out, _beside(op, "group_rebuild"), args, activation=activation[0]),
        Remake(codes, op, args, position=1),
        Remake(out, _beside(op, "unpack"), packed, approximates=True),
    ]


# abnkit's ops, in any backend's namespace. A new one needs a line here to be replayed.
_OWN: dict[str, Remaker] = {
    "forward": _fused_norm,
    "group_forward": _fused_group,
    "group_pack": _packed_group,
    "group_rebuild": _again,
}

_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
UPDATING_STATISTICS = (*_BATCH_NORMS, "batch_norm_gather", "batch_norm_update")
_SPECIAL: dict[str, Remaker] = {
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
    "native_dropout": _dropout,
    "bernoulli_": _bernoulli,
    **{
        f"_scaled_dot_product_{kind}": _attention
        for kind in (
            *("flash_attention", "flash_attention_for_cpu"),
            *("efficient_attention", "cudnn_attention"),
        )
    },
}

# Besides those that PyTorch tags as pointwise. Each gives the same result every time.
_DETERMINISTIC = frozenset(
    """
    convolution mm addmm bmm baddbmm mv addmv _addmm_activation
    native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface
    _softmax _safe_softmax _log_softmax log_sigmoid_forward glu _prelu_kernel
    relu gelu silu mish elu celu leaky_relu hardswish hardsigmoid hardtanh softplus threshold
    sum mean var std var_mean amax amin max min linalg_vector_norm logsumexp
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    grid_sampler_2d grid_sampler_3d cudnn_grid_sampler
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d
    clone _to_copy copy cat stack repeat roll flip tril triu where masked_fill fill
    pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im embedding index index_select gather
    _fft_r2c _fft_c2r _fft_c2c
    """.split()  # noqa: SIM905
)
_BLANK = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
_RESIZING = {"resize_", "resize_as_"}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


@cache
def rule_for(op: Any) -> Rule | None:
    """None for an op that neither makes nor writes a storage."""
    if (schema := schema_of(op)) is None:
        return Rule(op.name())
    namespace, name = schema.name.split("::")
    arguments = [(position, argument.name) for position, argument in enumerate(schema.arguments)]
    writes = tuple(
        a for a, given in zip(arguments, schema.arguments, strict=True) if given.is_write
    )
    if namespace.startswith("abnkit"):
        return Rule(name, _OWN.get(name), writes, fills=name == "forward", needs_grad_mode=False)
    if namespace != "aten":  # a collective's schema does not say what it writes, or when
        return Rule(name, writes=writes, exposes=bool(writes) or "c10d" in namespace)
    if name == "lift_fresh" or name in _RESIZING:  # the first may hand over NumPy's memory
        return Rule(name, exposes=True)
    if name == "set_" or torch.Tag.inplace_view in op.tags:
        return Rule(name, relabels=True)
    if op.is_view or name in _UNMARKED_VIEWS:
        return None
    if name in _SPECIAL and [given for _, given in writes] in ([], ["self"]):
        return Rule(name, _SPECIAL[name], writes, fills=bool(writes))
    base, remake = name.removesuffix("_"), None
    is_known = torch.Tag.pointwise in op.tags or base in _DETERMINISTIC
    if is_known and torch.Tag.nondeterministic_seeded not in op.tags:
        remake = _in_place if writes == ((0, "self"),) else None if writes else _again
    return Rule(name, remake, writes, is_blank=name in _BLANK and not writes)


def unmarked_writes(rule: Rule, args: Sequence[Any]) -> Sequence[Any]:
    """Running statistics, which these ops update with no word in their schemas."""
    if rule.name in _BATCH_NORMS:
        return args[3:5] if args[5] else ()
    return args[1:5] if rule.name.startswith(UPDATING_STATISTICS) else ()


def stock_saves_output(activation: int) -> bool | None:
    """Whether the stock activation saves its output or its input. None if it saves nothing.

    Of those that can do either, the one that takes less memory.
    """
    name = ACTIVATIONS[activation].name
    return None if name == "identity" else name in ("relu", "leaky_relu", "elu")
