"""Passes on what the monitor finds: to its report, as a warning, and to a JSON Lines file."""

import json
import math
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

from torch import nn

from abnkit.precision.monitor.bundles import save_bundle
from abnkit.precision.monitor.calls import ModelCall
from abnkit.precision.monitor.report import MonitorReport
from abnkit.precision.monitor.sampling import LayerSample
from abnkit.precision.monitor.updates import Stall
from abnkit.precision.trace.findings import Finding, error_summary
from abnkit.reports import Row

_FORMAT = {"format": "abnkit.monitor", "format_version": 1}
# These limits are needed because a broken run repeats its fault in every step.
_MOST_FINDINGS, _MOST_BUNDLES, _MOST_REMARKS = 100, 3, 10


class MonitorLog:
    def __init__(self, report: MonitorReport, model: nn.Module, folder: Path | None) -> None:
        self.report, self._suffix = report, "" if report.rank is None else f"-rank{report.rank}"
        self._model = model
        self._warned: set[str] = set()  # These modules have been reported as at risk.
        self._path = folder and folder.absolute() / f"precision{self._suffix}.jsonl"
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab+") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # An earlier run was killed within a line.
                    file.write(b"\n")
        self.write("start", [_FORMAT | {"every": report.trends.every}])

    def add_sample(self, layers: dict[str, LayerSample]) -> None:
        self.report.trends.add(layers)
        risks = self.report.at_risk
        self.write("sample", map(asdict, layers.values()))
        self.write("risk", map(asdict, risks))
        if new := [risk for risk in risks if risk.module not in self._warned]:
            self._warned |= {risk.module for risk in new}
            more = f" {len(risks) - 1} more are in the report's .at_risk." * (len(risks) > 1)
            self._warn(f"{new[0]}{more}")

    def add_stalls(self, stalls: list[Stall]) -> None:
        for stall in stalls:
            self.report.trends.add_share(stall.kind, stall.step, stall.share)
            if stall.is_serious and all(x.kind != stall.kind for x in self.report.stalls):
                self.report.stalls.append(stall)
                self.write("stall", [asdict(stall)])
                self.remark(str(stall))

    def add_findings(
        self, findings: list[Finding], step: int, call: ModelCall | None = None, scale: float = 1
    ) -> None:
        report, known, bundle = self.report, {x.site for x in self.report.findings}, None
        first, *_ = findings = [replace(x, step=step, rank=report.rank) for x in findings]
        new = [finding for finding in findings if finding.site not in known]
        report.findings += new[: _MOST_FINDINGS - len(report.findings)]
        is_new = first.site not in known and len(known) < _MOST_FINDINGS
        if is_new and self._path and call and len(report.bundles) < _MOST_BUNDLES:
            # A resumed run counts its steps from 0 again, so the plain name may be taken.
            names = (f"step-{step}{self._suffix}{f'-{n}' * (n > 1)}.pt" for n in count(1))
            try:
                path = next(x for x in map(self._path.with_name, names) if not x.exists())
                save_bundle(path, self._model, call, first, scale)
                report.bundles.append(bundle := path)
            except Exception as error:  # The disk may be full, for example.
                self.remark(f"The monitor could not save a bundle. {error_summary(error)}")
        self.write("fault", [first.row() | {"bundle": bundle and bundle.name}])
        if is_new:
            self._warn(f"{first}" + (f"\n  saved   {bundle}" if bundle else ""))

    def write(self, event: str, rows: Iterable[Row]) -> None:
        if self._path is None:
            return
        rank = self.report.rank
        lines = (json.dumps({"event": event, **_strict(row), "rank": rank}) for row in rows)
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write("".join(f"{line}\n" for line in lines))
        except OSError as error:
            self.remark(f"The monitor could not write its log. {error_summary(error)}")

    def remark(self, text: str) -> None:
        if text not in self.report.remarks and len(self.report.remarks) < _MOST_REMARKS:
            self.report.remarks.append(text)
            self._warn(text)

    def _warn(self, text: str) -> None:
        on = "" if self.report.rank is None else f" on rank {self.report.rank}"
        warnings.warn(f"abnkit.monitor_precision{on}: {text}", stacklevel=1)


def _strict(row: Row) -> Row:
    """Replaces inf and NaN, which JSON lacks, with strings that `float` reads back."""
    odd = {k: str(v) for k, v in row.items() if isinstance(v, float) and not math.isfinite(v)}
    return row | odd
