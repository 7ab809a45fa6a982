"""Defines `summary`, which reports what the engine has seen of a model's norms."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from abnkit.nn import InPlaceABN
from abnkit.ops.activations import ACTIVATIONS
from abnkit.remat.recomputing import Budgeted
from abnkit.reports import Report, Row
from abnkit.rewrite.bindings import installed_on
from abnkit.rewrite.converted_norms import is_layer, is_norm, synchronises
from abnkit.rewrite.converting import check_model
from abnkit.rewrite.forwards import is_excluded, settings_of, why_left_alone
from abnkit.rewrite.plan_summary import PlanSummary, summarise_budget, summarise_plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOT_RUN = "it has not run"
_NOT_TAKEN = (
    "it ran alone: in a checkpoint, outside any converted forward, or on an input that the engine "
    "does not take"
)


@dataclass(frozen=True)
class NormSite:
    name: str
    fused: bool  # whether it runs in one kernel with an addition or an activation
    pattern: str  # such as "norm + add + relu"
    method: str | None  # "recompute" or "inplace"; None if it has no abnkit kernel or no call
    sync: bool
    observed: bool  # whether the engine has seen a call of it
    reason: str  # why it is not fused, or has no activation


@dataclass(frozen=True)
class ConversionSummary(Report):
    sites: tuple[NormSite, ...]
    plan: PlanSummary | None = None  # if the model has a budget

    def __str__(self) -> str:
        norms = [super().__str__()] if self.sites or self.plan is None else []
        return "\n\n".join(norms + ([] if self.plan is None else [str(self.plan)]))

    def _repr_html_(self) -> str:
        norms = super()._repr_html_() if self.sites or self.plan is None else ""
        return norms + ("" if self.plan is None else self.plan._repr_html_())

    def title(self) -> str:
        return f"{sum(site.fused for site in self.sites)} of {len(self.sites)} norms fused"

    def rows(self) -> list[Row]:
        return [asdict(site) for site in self.sites]

    def shown_rows(self) -> list[Row]:
        hidden = {"fused", "observed"} | (set() if any(s.sync for s in self.sites) else {"sync"})
        return [{key: row[key] for key in row if key not in hidden} for row in self.rows()]

    def notes(self) -> list[str]:
        if any(site.reason == _NOT_RUN for site in self.sites):
            return ["What a norm is fused with shows once the model has run."]
        return []

    def plot(self) -> "Figure":
        from abnkit.reports.figures import look_of, new_figure

        if self.plan is not None and self.plan.modules:
            return self.plan.plot()
        counts = Counter((site.pattern, site.method or "stock") for site in self.sites)
        figure = new_figure(height=1.2 + 0.4 * len(counts))
        axes = figure.add_subplot(xlabel="norms (count)", title=self.title())
        for (pattern, method), count in reversed(counts.most_common()):
            look = look_of(method)
            bar = axes.barh(f"{pattern} ({method})", count, color=look.colour, hatch=look.hatch)
            axes.bar_label(bar, padding=3)
        axes.margins(x=0.1)
        axes.locator_params(axis="x", integer=True)
        return figure


def summary(model: nn.Module | Budgeted) -> ConversionSummary:
    """Lists each norm of a converted model, and what is fused with it, or why nothing is.

    With a budget, `.plan` says what the latest step kept and replayed in each module. For that, it
    also takes the `block` of `with abnkit.recompute(budget=...) as block`.
    """
    if isinstance(model, Budgeted):
        return ConversionSummary((), summarise_budget(model.planner))
    check_model("summary", model)
    sites = (_site(name, module) for name, module in model.named_modules() if is_norm(module))
    return ConversionSummary(tuple(sites), summarise_plan(model))


def _site(name: str, norm: Any) -> NormSite:
    sync = synchronises(norm) or isinstance(norm, nn.SyncBatchNorm)
    if is_layer(norm) and not is_excluded(norm):
        inverts = isinstance(norm, InPlaceABN) and norm._options(True).invertible
        pattern = f"{type(norm).__name__} ({norm.activation})"
        return NormSite(name, True, pattern, _method(inverts), sync, True, "")
    memory = {} if (forward := installed_on(norm)) is None else forward.memory
    outcome = memory["site"].outcome if "site" in memory else None
    if outcome is None or is_excluded(norm):
        return NormSite(name, False, "norm", None, sync, False, _why_unseen(norm, memory))
    code, is_prelu, adds, inverts, reader = outcome
    activation = ["prelu" if is_prelu else ACTIVATIONS[code].name] * (code > 0)
    pattern = " + ".join(["norm", *["add"] * adds, *activation])
    reason = "" if activation else f"what comes next is {reader}"
    return NormSite(name, bool(activation or adds), pattern, _method(inverts), sync, True, reason)


def _why_unseen(norm: nn.Module, memory: dict[str, Any]) -> str:
    if is_excluded(norm):
        return "excluded"
    if settings_of(norm) is None:
        return f"left alone: {why_left_alone(norm) or 'abnkit.convert has not been called on it'}"
    return _NOT_TAKEN if memory.get("has_run") else _NOT_RUN


def _method(inverts: bool) -> str:
    return "inplace" if inverts else "recompute"
