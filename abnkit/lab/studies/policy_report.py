"""The table and figure of the study of precision policies."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from abnkit.reports import Report, Row, format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS = (
    ("train_fps", "training (frames/s)", 1),
    ("inference_fps", "inference (frames/s)", 1),
    ("saved_bytes", "held for backward (MiB)", 2**20),
)


@dataclass(frozen=True)
class PolicyMeasurement:
    policy: str
    dtype: str
    cudnn: bool
    method: str
    train_fps: float | None  # None where the model raised
    inference_fps: float | None
    saved_bytes: int | None
    peak_bytes: int | None  # of activations
    skipped_steps: int
    first_nonfinite_step: int | None
    nonfinite: str | None  # loss, weights, statistics or eval output
    last_loss: float | None
    cause: str | None  # by trace_precision
    error: str | None

    @property
    def setting(self) -> str:
        return f"{self.policy} {self.dtype}" + ("" if self.cudnn else ", no cuDNN")

    @property
    def trouble(self) -> str | None:
        if self.nonfinite is not None:
            return f"{self.nonfinite}, step {self.first_nonfinite_step}"
        return self.error and "raises"


@dataclass(frozen=True)
class PolicyReport(Report):
    model: str
    shape: tuple[int, ...]
    optimizer: str
    steps: int
    device: str
    outcomes: tuple[PolicyMeasurement, ...]

    def title(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.model} on {shape} input, {self.steps} steps of {self.optimizer}"

    def rows(self) -> list[Row]:
        return [asdict(outcome) for outcome in self.outcomes]

    def shown_rows(self) -> list[Row]:
        return [
            {
                "policy": o.policy,
                "dtype": o.dtype,
                "cudnn": o.cudnn,
                "method": o.method,
                "train fps": o.train_fps,
                "infer fps": o.inference_fps,
                "saved": o.saved_bytes and format_bytes(o.saved_bytes),
                "peak": o.peak_bytes and format_bytes(o.peak_bytes),
                "skipped": o.skipped_steps,
                "loss": o.last_loss,
                "first non-finite": o.trouble,
            }
            for o in self.outcomes
        ]

    def notes(self) -> list[str]:
        reasons: dict[str, list[str]] = {}
        for o in self.outcomes:
            if reason := "; ".join(filter(None, [o.cause, o.error])):
                reasons.setdefault(reason, []).append(f"{o.method} {o.setting}")
        notes = [f"{'; '.join(cases)}: {reason}" for reason, cases in reasons.items()]
        if not any(outcome.trouble for outcome in self.outcomes):
            notes.append("Nothing failed: every loss, weight, statistic and output stayed finite.")
        notes.append("A frame is one item of the batch. Memory is that of activations.")
        if self.device == "cpu":
            notes.append("These are CPU timings, which do not predict a GPU's. cudnn means oneDNN.")
        return notes

    def plot(self) -> "Figure":
        from abnkit.lab.studies import charts
        from abnkit.reports.figures import as_text

        settings = list(dict.fromkeys(outcome.setting for outcome in self.outcomes))
        height = max(1.8, 0.17 * len(self.outcomes) + 0.4)
        figure, grid = charts.panels(1, len(_PANELS) + 1, (2.4, height), sharey=True)
        for axes, (name, label, unit) in zip(grid[0], _PANELS, strict=False):
            self._draw_bars(axes, settings, name, unit)
            axes.set_xlabel(label)
        self._write_troubles(grid[0, -1], settings)
        grid[0, 0].set_yticks(range(len(settings)), settings)
        grid[0, 0].set_ylim(len(settings) - 0.5, -0.5)
        caveat = "\nCPU timings, which do not predict a GPU's" * (self.device == "cpu")
        charts.add_legend(figure, as_text(self.title()) + caveat)
        return figure

    @property
    def _methods(self) -> list[str]:
        return list(dict.fromkeys(outcome.method for outcome in self.outcomes))

    def _position(self, outcome: PolicyMeasurement, settings: list[str]) -> float:
        within = (self._methods.index(outcome.method) + 0.5) / len(self._methods) - 0.5
        return settings.index(outcome.setting) + 0.8 * within

    def _draw_bars(self, axes: "Axes", settings: list[str], name: str, unit: int) -> None:
        from abnkit.reports.figures import look_of

        for method in self._methods:
            shown = [o for o in self.outcomes if o.method == method and getattr(o, name)]
            look = look_of(method)
            axes.barh(
                [self._position(outcome, settings) for outcome in shown],
                [getattr(outcome, name) / unit for outcome in shown],
                0.8 / len(self._methods),
                color=look.colour,
                hatch=look.hatch,
                label=method,
            )

    def _write_troubles(self, axes: "Axes", settings: list[str]) -> None:
        axes.set(xticks=[], xlabel="skipped steps; first non-finite")
        for o in self.outcomes:
            skipped = o.skipped_steps and f"{o.skipped_steps} skipped"
            text = "; ".join(filter(None, [skipped or None, o.trouble])) or "none"
            axes.text(
                *(0.03, self._position(o, settings), f"{o.method}: {text}"),
                va="center",
                fontsize=7,
                color="black" if text != "none" else "#777777",
                fontweight="bold" if o.trouble else "normal",
            )
