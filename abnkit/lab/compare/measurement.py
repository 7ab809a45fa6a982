"""One row of a comparison."""

from dataclasses import dataclass

from abnkit.lab.workload.budgets import method_label


@dataclass(frozen=True)
class Measurement:
    """The figures of one method in one dtype. A figure that was not measured is None."""

    method: str
    dtype: str
    budget: float | str | None = None
    held_bytes: int | None = None
    peak_bytes: int | None = None
    allocator_peak_bytes: int | None = None
    total_peak_bytes: int | None = None
    largest_batch: int | None = None
    step_seconds: float | None = None
    gradient_error: float | None = None
    failure: str | None = None
    wrapped: str | None = None  # the modules that checkpoint or compile wrapped

    @property
    def label(self) -> str:
        return method_label(self.method, self.budget)
