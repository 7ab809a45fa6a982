"""Keeps the candidates, which are ops that made an inf or NaN that may turn out to matter."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from torch import Tensor

from abnkit.precision.trace.findings import Finding

_MOST_UNREAD = 1000  # The limit is needed because a broken run repeats its faults in every step.
_numbers = count()


@dataclass(eq=False)
class Candidate:
    finding: Finding
    may_be_a_mask: bool = False
    is_internal: bool = False  # Inside abnkit's layers, the reference backend may compute 0 / 0.
    is_scaled: bool = False  # It overflowed in a gradient that a loss scaler has enlarged.
    number: int = field(default_factory=_numbers.__next__)
    matters: bool = False  # It reached the loss, an output, a statistic or a gradient.
    skips: bool = False  # It is scaled and stayed non-finite, so the scaler skips the step.
    applied: bool = False  # It reached a weight.

    @property
    def is_fault(self) -> bool:
        return self.applied or (self.matters and not self.skips)

    @property
    def settled(self) -> bool:
        """Its verdict cannot change, so the tracer no longer follows it value by value."""
        return self.applied or self.skips or (self.matters and not self.is_scaled)


class Mark(NamedTuple):
    """Says which of a tensor's values a candidate has made non-finite, or finite and wrong."""

    where: Tensor | None  # None means all of them.
    floor: float  # In float64, its infinities would have had at least this magnitude.


Marks = dict[Candidate, Mark]


@dataclass
class Candidates:
    """Keeps the first candidate of each op and source line, with its verdict."""

    unexplained: str | None = None  # This names the first op that read NaN from outside the trace.
    # These results count as faults until an op reads them, because any of them may be the loss.
    # For each candidate, the flag says whether its values are non-finite in that result.
    unread: dict[int, dict[Candidate, bool]] = field(default_factory=dict)
    _seen: dict[object, Finding] = field(default_factory=dict)
    _mattered: dict[object, Candidate] = field(default_factory=dict)

    def add(self, marks: Marks) -> Marks:
        for candidate in marks:
            if not candidate.is_internal:
                self._seen.setdefault(candidate.finding.site, candidate.finding)
        return marks

    def confirm(
        self, candidate: Candidate, non_finite: bool = True, in_weights: bool = False
    ) -> Candidate:
        """Records that the candidate's values have reached something that matters."""
        candidate.matters = True
        candidate.skips |= candidate.is_scaled and non_finite
        candidate.applied |= in_weights and (non_finite or not candidate.skips)
        key = candidate.finding.site, candidate.is_fault
        known = self._mattered.get(key)
        if known is None or known.is_fault != candidate.is_fault or candidate.number < known.number:
            self._mattered[key] = candidate
        return candidate

    def hold(self, key: int, candidates: dict[Candidate, bool]) -> None:
        self.unread[key] = candidates
        if len(self.unread) > _MOST_UNREAD:
            for candidate, non_finite in self.unread.pop(next(iter(self.unread))).items():
                self.confirm(candidate, non_finite)

    def verdicts(self) -> tuple[list[Finding], list[Finding], list[Finding]]:
        """Returns the faults, the overflows that only make a scaler skip, and the harmless rest."""
        held = [pair for candidates in self.unread.values() for pair in candidates.items()]
        mattered = {*self._mattered.values(), *(candidate for candidate, _ in held)}
        skips = {x for x in mattered if x.skips} | {x for x, bad in held if bad and x.is_scaled}
        skips = {candidate for candidate in skips if not candidate.applied}
        named = {candidate.finding.site for candidate in mattered}
        harmless = [finding for site, finding in self._seen.items() if site not in named]
        return _first_of_each_site(mattered - skips), _first_of_each_site(skips), harmless


def _first_of_each_site(candidates: Iterable[Candidate]) -> list[Finding]:
    first: dict[object, Finding] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.number):
        first.setdefault(candidate.finding.site, candidate.finding)
    return list(first.values())
