"""Describes what the tracer found: one op, its inputs and a cure."""

import math
import textwrap
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from abnkit.precision.trace.op_location import Phase, Source
from abnkit.precision.trace.scans import Extent, can_scan, extent_of, in_memory_order
from abnkit.reports import Row

Kind = Literal["overflow", "division by zero", "invalid value", "dtype mismatch"]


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
