"""The table and figure of the study of precision policies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.figure import Figure

from abnkit.lab.studies import charts
from abnkit.lab.studies.report import StudyReport
from abnkit.reports import format_bytes
from abnkit.reports.figures import look_of

_BARS = (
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
    train_fps: float | None  # None if the model raised an error
    inference_fps: float | None
    saved_bytes: int | None
    peak_bytes: int | None  # counts only activations
    skipped_steps: int
    first_nonfinite_step: int | None
    nonfinite: str | None  # loss, weights, statistics or eval output
    last_loss: float | None
    cause: str | None  # the op that trace_precision blames
    error: str | None

    @property
    def setting(self) -> str:
        return f"{self.policy} {self.dtype}" + ("" if self.cudnn else ", no cuDNN")

    @property
    def trouble(self) -> str | None:
        if self.nonfinite is not None:
            return f"{self.nonfinite}, step {self.first_nonfinite_step}"
        return self.error and "raises"


def policy_report(heading: str, outcomes: Sequence[PolicyMeasurement], on_cpu: bool) -> StudyReport:
    table = [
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
        for o in outcomes
    ]
    reasons: dict[str, list[str]] = {}
    for o in outcomes:
        if reason := "; ".join(filter(None, [o.cause, o.error])):
            reasons.setdefault(reason, []).append(f"{o.method} {o.setting}")
    remarks = [f"{'; '.join(cases)}: {reason}" for reason, cases in reasons.items()]
    if not any(outcome.trouble for outcome in outcomes):
        remarks.append("Nothing failed: every loss, weight, statistic and output stayed finite.")
    remarks.append("A frame is one item of the batch. Memory is that of activations.")
    if on_cpu:
        remarks.append("These are CPU timings, which do not predict a GPU's. cudnn means oneDNN.")
    return StudyReport(heading, outcomes, partial(_draw, outcomes, on_cpu), table, remarks)


def _draw(outcomes: Sequence[PolicyMeasurement], on_cpu: bool, title: str) -> Figure:
    settings = list(dict.fromkeys(outcome.setting for outcome in outcomes))
    methods = list(dict.fromkeys(outcome.method for outcome in outcomes))
    height = max(1.8, 0.17 * len(outcomes) + 0.4)
    figure, (row,) = charts.panels(1, len(_BARS) + 1, (2.4, height), sharey=True)
    for o in outcomes:
        within = (methods.index(o.method) + 0.5) / len(methods) - 0.5
        place, look = settings.index(o.setting) + 0.8 * within, look_of(o.method)
        for axes, (name, label, unit) in zip(row, _BARS, strict=False):
            style = {"color": look.colour, "hatch": look.hatch, "label": o.method}
            axes.barh(place, (getattr(o, name) or 0) / unit, 0.8 / len(methods), **style)
            axes.set_xlabel(label)
        skipped = f"{o.skipped_steps} skipped" if o.skipped_steps else None
        text = "; ".join(filter(None, [skipped, o.trouble]))
        row[-1].text(
            *(0.03, place, f"{o.method}: {text or 'none'}"),
            va="center",
            fontsize=7,
            color="black" if text else "#777777",
            fontweight="bold" if o.trouble else "normal",
        )
    row[-1].set(xticks=[], xlabel="skipped steps; first non-finite")
    row[0].set_yticks(range(len(settings)), settings)
    row[0].set_ylim(len(settings) - 0.5, -0.5)
    charts.add_legend(figure, title + "\nCPU timings, which do not predict a GPU's" * on_cpu)
    return figure
