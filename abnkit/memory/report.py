"""Defines the report that `profile_memory` returns."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from abnkit.memory.timeline import Moment
from abnkit.remat.sizes import parse_size
from abnkit.reports import Report, Row, format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 10


@dataclass(frozen=True)
class LayerMemory:
    name: str  # as in `named_modules`; "" is the model's own code and the loss
    kind: str
    saved_bytes: int


@dataclass(frozen=True)
class OpMemory:
    name: str
    saved_bytes: int


@dataclass(frozen=True)
class MemoryReport(Report):
    """Describes one training step. Each storage counts once, for the first op that saves it.

    Attributes:
        saved_bytes: what is held for backward after forward, without parameters and buffers.
        peak_bytes: the most activation memory at any time: inputs, activations, their gradients.
        allocator_peak_bytes: that peak as the allocator counts it, with the libraries' workspaces.
        parameter_bytes: parameters and buffers.
        layers: the modules that hold something for backward, in the order of forward.
        ops: the same bytes by op, largest first.
        timeline: the memory in use after each allocation.
    """

    model: str
    device: str
    precision: str | None
    batch: int | None
    saved_bytes: int
    peak_bytes: int
    allocator_peak_bytes: int | None
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    layers: tuple[LayerMemory, ...] = field(repr=False)
    ops: tuple[OpMemory, ...] = field(repr=False)
    timeline: tuple[Moment, ...] = field(repr=False)

    @property
    def total_peak_bytes(self) -> int:
        """The peak with parameters, gradients, and the optimizer's state and temporaries."""
        return max(map(self._total, self.timeline))

    def largest_batch(self, memory: int | float | str, *, batch: int | None = None) -> int:
        """Returns the largest batch that fits `memory`, in bytes or as "16GiB"; 0 if none does.

        Activations are taken to grow in proportion to the batch. Pass the profiled `batch` if it
        was not the first dimension of the first input.
        """
        limit, batch = parse_size(memory), self.batch if batch is None else batch
        if batch is None or batch < 1:
            raise ValueError("largest_batch needs batch=, the number of samples that were profiled")
        limits = [
            (limit - self._total(m) + m.growing_bytes, m.growing_bytes) for m in self.timeline
        ]
        if any(free < 0 for free, _ in limits):
            return 0
        return min(free * batch // growing for free, growing in limits if growing)

    def largest_layers(self) -> list[LayerMemory]:
        return sorted(self.layers, key=lambda layer: -layer.saved_bytes)[:_SHOWN]

    def title(self) -> str:
        facts = (self.batch and f"batch {self.batch}", self.precision, self.device)
        return f"Memory of a training step: {self.model}, {', '.join(f for f in facts if f)}"

    def rows(self) -> list[Row]:
        return [asdict(layer) for layer in self.layers]

    def shown_rows(self) -> list[Row]:
        shown = self.largest_layers()
        rows = [(layer.name or "(model)", layer.kind, layer.saved_bytes) for layer in shown]
        if others := len(self.layers) - len(shown):
            rows.append((f"{others} more", "", self.saved_bytes - sum(row[2] for row in rows)))
        return [
            {"layer": name, "kind": kind, "held": format_bytes(size), "share": self._share(size)}
            for name, kind, size in rows
        ]

    def notes(self) -> list[str]:
        ops = ", ".join(f"{op.name} {self._share(op.saved_bytes)}" for op in self.ops[:5])
        top = max(self.timeline, key=lambda moment: moment.activation_bytes)
        where = f"{top.phase}{f' of {top.layer}' if top.layer else ''} ({top.op})"
        peak = f"Peak of activations: {format_bytes(self.peak_bytes)}, in {where}."
        if self.allocator_peak_bytes:
            peak += f" With the libraries' workspaces: {format_bytes(self.allocator_peak_bytes)}."
        return [
            f"Held for backward: {format_bytes(self.saved_bytes)}{f' ({ops})' if ops else ''}.",
            peak,
            f"Total peak: {format_bytes(self.total_peak_bytes)}. Parameters take "
            f"{format_bytes(self.parameter_bytes)}, their gradients "
            f"{format_bytes(self.gradient_bytes)}, optimizer state "
            f"{format_bytes(self.optimizer_bytes)}.",
        ]

    def plot(self) -> "Figure":
        from abnkit.memory.plots import memory_figure

        layers = {layer.name or "(model)": layer.saved_bytes for layer in self.largest_layers()}
        ops = {op.name: op.saved_bytes for op in self.ops[:_SHOWN]}
        resident = self.parameter_bytes + self.optimizer_bytes
        return memory_figure(self.title(), self.timeline, resident, layers, ops)

    def _share(self, size: int) -> str:
        return f"{size / self.saved_bytes:.1%}"

    def _total(self, moment: Moment) -> int:
        passing = moment.activation_bytes + moment.gradient_bytes + moment.update_bytes
        return self.parameter_bytes + self.optimizer_bytes + passing
