"""The report of a training run."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Epoch:
    """Steps, skipped steps and seconds count from the start of the run."""

    epoch: int
    steps: int
    train_loss: float  # the mean over this epoch's steps
    test_accuracy: float  # from 0 to 1
    skipped_steps: int  # by the loss scaler
    seconds: float


@dataclass(frozen=True)
class TrainingReport(Report):
    model: str
    data: str
    method: str
    policy: str
    ranks: int
    sync: bool
    epochs: tuple[Epoch, ...]

    @property
    def test_accuracy(self) -> float:
        """The accuracy after the last epoch."""
        return self.epochs[-1].test_accuracy

    def title(self) -> str:
        statistics = "sync" if self.sync else "local"
        ranks = f", {self.ranks} ranks with {statistics} statistics" if self.ranks > 1 else ""
        return f"{self.model} on {self.data}: {self.method}, {self.policy}{ranks}"

    def rows(self) -> list[Row]:
        return [asdict(epoch) for epoch in self.epochs]

    def shown_rows(self) -> list[Row]:
        return [
            {
                "epoch": epoch.epoch,
                "steps": epoch.steps,
                "training loss": epoch.train_loss,
                "test accuracy": f"{epoch.test_accuracy:.2%}",
                "skipped steps": epoch.skipped_steps,
                "seconds": f"{epoch.seconds:.1f}",
            }
            for epoch in self.epochs
        ]

    def notes(self) -> list[str]:
        broken = [epoch.epoch for epoch in self.epochs if not math.isfinite(epoch.train_loss)]
        advice = "Lower the learning rate, or look for an overflow with abnkit.trace_precision."
        return [f"The loss was not finite in epoch {broken[0]}. {advice}"] if broken else []

    def plot(self) -> "Figure":
        from matplotlib.ticker import MaxNLocator

        from abnkit.reports.figures import as_text, look_of, new_figure

        figure, look = new_figure(), look_of(self.method)
        figure.suptitle(as_text(self.title()), fontsize="medium", wrap=True)
        curves = {
            "training loss (cross-entropy, nats)": [epoch.train_loss for epoch in self.epochs],
            "test accuracy (%)": [100 * epoch.test_accuracy for epoch in self.epochs],
        }
        numbers = [epoch.epoch for epoch in self.epochs]
        for axes, (label, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
            axes.plot(numbers, values, color=look.colour, marker=look.marker)
            axes.set(xlabel="epoch", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
        return figure
