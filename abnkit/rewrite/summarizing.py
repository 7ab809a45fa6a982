"""`summary`."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import nn

from abnkit.nn import ABN, ABNSync, InPlaceABN
from abnkit.nn.group_layers import SampleNormAct
from abnkit.reports import Report, Row
from abnkit.rewrite.converting import check_model, has_kernels, is_norm, why_not_followed
from abnkit.rewrite.excluding import is_excluded
from abnkit.rewrite.fusion.dry_run import expected_fusions
from abnkit.rewrite.fusion.installing import why_left_alone
from abnkit.rewrite.fusion.norms import CALLED_FROM_OUTSIDE, Fusion
from abnkit.rewrite.plan_summary import PlanSummary, summarise_plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNSEEN = "no call of it has been seen"


@dataclass(frozen=True)
class NormSite:
    name: str
    fused: bool  # with an addition or an activation
    pattern: str  # such as "norm + add + relu"
    method: str | None  # "recompute" or "inplace"; None if it has no abnkit kernel or no call
    sync: bool
    observed: bool  # from the norm's latest call, rather than expected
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
        if any(site.method and not site.observed for site in self.sites):
            return ["Expected from the code. Once a norm has run, its row shows its latest call."]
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


def summary(model: nn.Module) -> ConversionSummary:
    """Each norm of a converted model: what is fused with it, or why nothing is.

    With a budget, `.plan` says what the latest step kept and replayed in each module.
    """
    check_model("summary", model)
    norms = {n: m for n, m in model.named_modules() if is_norm(m)}
    unseen = any(
        "_record" in vars(m) and vars(m)["_record"].outcome is None for m in norms.values()
    )
    expected = expected_fusions(model) if unseen else {}
    sites = (_site(name, norm, expected.get(norm)) for name, norm in norms.items())
    return ConversionSummary(
        tuple(_with_callers_fault(site, model) for site in sites), summarise_plan(model)
    )


def _with_callers_fault(site: NormSite, model: nn.Module) -> NormSite:
    if site.reason.startswith((_UNSEEN, CALLED_FROM_OUTSIDE)):
        path = site.name.split(".")
        for name in (".".join(path[:length]) for length in range(len(path), -1, -1)):
            caller = model.get_submodule(name)
            if why := why_not_followed(caller):
                return replace(site, reason=f"{type(caller).__name__} is not followed: {why}")
    return site


def _site(name: str, norm: Any, expected: Fusion | None) -> NormSite:
    if is_excluded(norm):
        sync = isinstance(norm, ABNSync) or getattr(norm, "_identity", None) is not None
        return NormSite(name, False, "norm", None, sync, False, "excluded")
    if isinstance(norm, ABN | SampleNormAct):
        inverts = isinstance(norm, InPlaceABN) and norm._options(True).invertible
        pattern, method = f"{type(norm).__name__} ({norm.activation})", _method(inverts)
        return NormSite(name, True, pattern, method, isinstance(norm, ABNSync), True, "")
    if not has_kernels(norm):
        why = f"left alone: {why_left_alone(norm) or 'abnkit.convert has not been called on it'}"
        return NormSite(name, False, "norm", None, isinstance(norm, nn.SyncBatchNorm), False, why)
    sync, outcome = getattr(norm, "_identity", None) is not None, norm._record.outcome or expected
    if outcome is None:
        why = _UNSEEN + ", or its own forward does the work" * getattr(norm, "_owns_forward", False)
        return NormSite(name, False, "norm", None, sync, False, why)
    activates = outcome.activation != "identity"
    pattern = " + ".join(["norm", *["add"] * outcome.adds, *[outcome.activation] * activates])
    return NormSite(
        *(name, activates or outcome.adds, pattern, _method(outcome.inverts), sync),
        observed=norm._record.outcome is not None,
        reason="" if activates else outcome.stopped_by,
    )


def _method(inverts: bool) -> str:
    return "inplace" if inverts else "recompute"
