"""Describes what the tracer found: one op, its inputs, and what to do about it."""

import math
import textwrap
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from abnkit.precision.casting import HALVES
from abnkit.precision.trace.op_location import Phase, Source
from abnkit.precision.trace.scans import FLOAT8, Extent, can_scan, extent_of, in_memory_order
from abnkit.reports import Row

Kind = Literal["overflow", "division by zero", "invalid value", "dtype mismatch"]
_IN_FLOAT32 = (
    "Compute it in float32: call .float() on its inputs, with autocast off, or wrap the function "
    "in abnkit.float32_op."
)
_OVERFLOWS = {
    ("literal",): "The number passes 65,504. Keep counts as Python numbers or in float32.",
    ("to_copy", "to", "copy"): (
        "The values do not fit the dtype that they are cast to, by hand or by autocast. Scale "
        "them down before the cast, or use bfloat16. For a mask, use torch.finfo(dtype).min."
    ),
    ("sum", "cumsum", "nansum", "prod", "cumprod", "linalg_vector_norm", "norm", "var", "dot"): (
        "The total does not fit in float16. Reduce in float32, with dtype=torch.float32 or "
        ".float(), and divide before casting back. mean() is safe where sum() / size is not."
    ),
    ("index_add", "scatter_add", "scatter_reduce", "index_put", "index_reduce"): (
        "The sums are held in float16. abnkit.scatter adds in a wider type."
    ),
    ("exp", "expm1", "exp2", "cosh", "sinh"): (
        "In float16, exp overflows above 11.09. Subtract the maximum first, or use softmax, "
        "logsumexp or softplus, which do."
    ),
    ("pow", "square", "mse_loss"): f"In float16, a square overflows from 256. {_IN_FLOAT32}",
    ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "convolution", "conv2d"): (
        "The products add up past 65,504. Normalise or scale the inputs first (in attention, "
        "scale q before the product), run this layer in float32, or use bfloat16."
    ),
}


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def error_summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def module_label(module: str | None) -> str:
    return "(outside the model)" if module is None else module or "(the model itself)"


@dataclass(frozen=True)
class Operand:
    """Describes a tensor or number that an op used. `low` and `high` bound its finite values."""

    name: str
    dtype: torch.dtype | None  # It is None for a Python number.
    shape: tuple[int, ...]
    low: float | None = None
    high: float | None = None
    infinite: bool = False
    nan: bool = False

    @classmethod
    def of_tensor(cls, name: str, tensor: Tensor, earlier: Extent | None = None) -> "Operand":
        """Describes a tensor. `earlier` is its range before an in-place op wrote over it."""
        name = "input" if name == "self" else name  # PyTorch's manual calls it so.
        head = (name, tensor.dtype, () if tensor.is_nested else tuple(tensor.shape))
        if tensor.dtype in (torch.int32, torch.int64) and not tensor.is_nested:
            tensor = tensor.double()
        if not can_scan(tensor):
            return cls(*head)
        extent = earlier or extent_of(tensor)
        if extent.finite:
            return cls(*head, *extent)
        if earlier is not None:
            return cls(*head, None, None, not extent.nan, extent.nan)
        values = in_memory_order(tensor)
        finite = values[values.isfinite()]
        low, high = extent_of(finite) if finite.numel() else (None, None)
        return cls(*head, low, high, bool(values.isinf().any()), extent.nan)

    @classmethod
    def of_number(cls, name: str, number: float) -> "Operand":
        return cls(name, None, (), number, number, math.isinf(number), math.isnan(number))

    def __str__(self) -> str:
        if self.dtype is None:
            return f"{self.name} = {self.low:g}"
        parts = [] if self.low is None else [f"{self.low:.6g} to {self.high:.6g}"]
        parts += ["inf"] * self.infinite + ["NaN"] * self.nan
        return ", ".join([f"{self.name}: {dtype_name(self.dtype)} {list(self.shape)}", *parts])


@dataclass(frozen=True)
class Finding:
    """Describes an op that made values non-finite, or that refused its inputs' dtypes.

    `module` is a name from `named_modules()`, or None outside the model. In backward, `module`
    and `source` are those of the forward op, and `node` is the name of its autograd node.
    """

    kind: Kind
    op: str
    phase: Phase
    module: str | None
    source: Source | None
    inputs: tuple[Operand, ...]
    output: Operand | None = None
    node: str | None = None
    loss_scale: float = 1.0
    error: str | None = None  # The op raised this message.
    cure: str = ""
    step: int | None = None  # Only `monitor_precision` sets the step and the rank.
    rank: int | None = None

    @property
    def site(self) -> tuple[object, ...]:
        """This key is the same each time that a fault repeats."""
        return self.kind, self.op, self.phase, self.module, self.source

    def row(self) -> Row:
        """Returns the finding as plain values."""
        texts = {
            "source": self.source and f"{self.source}: {self.source.code}",
            "inputs": "; ".join(map(str, self.inputs)),
            "output": self.output and str(self.output),
        }
        return vars(self) | texts

    def in_brief(self) -> str:
        return f"{self.kind} in {self.op}, {self.phase}, in {module_label(self.module)}"

    def __str__(self) -> str:
        phase = self.phase + (f" ({self.node})" if self.node else "")
        if self.loss_scale != 1:
            phase += f", loss scale {self.loss_scale:g}"
        fields = [("module", module_label(self.module)), ("phase", phase)]
        if self.step is not None:
            rank = "" if self.rank is None else f", rank {self.rank}"
            fields.insert(0, ("step", f"{self.step}{rank}"))
        if self.source is not None:
            fields += [("source", str(self.source)), ("", self.source.code)]
        fields += [("" if i else "inputs", str(value)) for i, value in enumerate(self.inputs)]
        fields += [("result", str(self.output or "")), ("error", self.error or "")]
        fields += [("" if i else "cure", x) for i, x in enumerate(textwrap.wrap(self.cure, 88))]
        lines = [f"  {label:<8}{text}" for label, text in fields if text]
        return "\n".join([f"{self.kind} in {self.op}", *lines])


def with_cure(finding: Finding, family: str = "") -> Finding:
    """Adds a cure. `family` is the op's name without its namespace or underscores."""
    if finding.kind == "dtype mismatch":
        cure = _for_mismatch(finding)
    elif finding.phase == "optimizer" and finding.output and finding.output.dtype == torch.float16:
        cure = (
            "The optimizer is working in float16, where Adam's eps of 1e-8 and small squared "
            "gradients round to 0. Keep float32 weights, as the policies O1 and O2 do."
        )
    elif finding.kind == "overflow":
        cure = _for_overflow(finding, family)
    elif finding.kind == "division by zero":
        cure = _for_zero(finding)
    else:
        cure = _for_invalid(finding, family)
    return replace(finding, cure=cure)


def _for_overflow(finding: Finding, family: str) -> str:
    if finding.output is None:
        return "The constant does not fit the tensor's dtype. Use torch.finfo(x.dtype).min or .max."
    if (dtype := finding.output.dtype) is not None and dtype in FLOAT8:
        return (
            f"The values pass {torch.finfo(dtype).max:,g}, the largest {dtype_name(dtype)}, and "
            "saturate or become inf or NaN. Scale the tensor by its present largest value before "
            "the cast, or keep this layer in bfloat16. Float8 e4m3 ends at 448, and e5m2 at 57,344."
        )
    if finding.output.dtype != torch.float16:
        return (
            "The values pass the range of float32 or more, so mixed precision is not the cause. "
            "Look for a diverging run, or an exp or a product that belongs in log space."
        )
    if finding.output.name.startswith("running_"):
        return (
            "The running statistics are in float16. Keep the norms in float32, as the policies "
            "O2 and O3-norms do, or use abnkit's layers, whose statistics stay in float32."
        )
    if finding.phase == "backward" and finding.loss_scale > 1:
        return (
            f"The gradient, times the loss scale of {finding.loss_scale:g}, passes 65,504. The "
            "scaler skips this step and lowers the scale, which is normal now and then. To "
            "start with a safe scale, trace a float32 step."
        )
    if finding.phase == "backward":
        return (
            "The gradient passes 65,504. Lower any loss scale, take the loss's mean in place of "
            "its sum, run this layer in float32, or use bfloat16."
        )
    general = f"The result passes 65,504, the largest float16. {_IN_FLOAT32} Or use bfloat16."
    return next((cure for families, cure in _OVERFLOWS.items() if family in families), general)


def _for_zero(finding: Finding) -> str:
    cure = "The op is infinite at this input, as 1 / x is at 0. Add an epsilon, or clamp the input."
    if finding.phase == "backward":
        cure = (
            "The derivative is infinite here, as that of sqrt or log is at 0. Add an epsilon or "
            "clamp before the op: torch.where after it does not protect the gradient."
        )
    if any(value.dtype == torch.float16 for value in finding.inputs):
        cure += " In float16, values under 3e-8 round to 0, an epsilon of 1e-8 included."
    return cure


def _for_invalid(finding: Finding, family: str) -> str:
    if not any(value.infinite for value in finding.inputs):
        return (
            "An input is outside the op's domain, as a negative number is for sqrt or log, or "
            "the op divided 0 by 0 or overflowed inside. Clamp the input, or compute in float32: "
            "rounding can make E[x²] - E[x]² negative."
        )
    if "softmax" in family or "attention" in family:
        return (
            "A row is masked with -inf throughout, so its softmax is 0 / 0. Leave one position "
            "open in each row, or mask with torch.finfo(dtype).min."
        )
    return (
        "An infinity that was put there on purpose, or came with the data, reached an op that "
        "cannot take it, as in 0 * inf. Select with torch.where or masked_fill before this op."
    )


def _for_mismatch(finding: Finding) -> str:
    dtypes = {value.dtype for value in finding.inputs if value.dtype is not None}
    floats = sorted(dtype_name(dtype) for dtype in dtypes if dtype.is_floating_point)
    if not dtypes.intersection(HALVES):
        return "Cast the inputs to the dtypes that the op names, with .to(dtype)."
    if any(value.name.startswith("running_") for value in finding.inputs):
        return (
            "This norm's input, parameters and running statistics have dtypes that it cannot "
            "mix. Keep all its tensors in float32, or use abnkit's layers, which take any mix."
        )
    wrap = "If the function takes only float32, wrap it in abnkit.float32_op."
    if len(floats) < 2:
        return f"It does not take {floats[0]}. {wrap}"
    cure = f"It got {' and '.join(floats)}. Cast one to the other, and make new tensors with "
    cure += f"x.new_zeros(...) or dtype=x.dtype. {wrap}"
    if finding.phase == "backward":
        cure += " A custom backward runs outside autocast unless it has torch.amp.custom_bwd."
    return cure
