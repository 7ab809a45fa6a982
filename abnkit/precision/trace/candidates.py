"""Keeps the candidates: ops that made non-finite values, which may turn out to matter."""

from dataclasses import dataclass, field

from abnkit.precision.trace.findings import Finding

Site = tuple[object, ...]

_MOST_ENDS = 1000  # a run that has gone wrong repeats its faults at every step


@dataclass(eq=False)
class Candidate:
    finding: Finding
    may_be_a_mask: bool = False
    is_internal: bool = False  # the reference backend ranks channels by ratios that may be 0 / 0
    is_scaled: bool = False  # an overflow of a gradient that a loss scaler has enlarged
    number: int = 0
    matters: bool = False  # it reached the loss, an output, a statistic or a gradient
    skips: bool = False  # it is scaled and arrived non-finite, so that the scaler sees it
    applied: bool = False  # it reached a weight

    @property
    def is_fault(self) -> bool:
        return self.applied or (self.matters and not self.skips)

    @property
    def settled(self) -> bool:
        """Tells whether it is known to matter, so that only its inf and NaN need following."""
        return self.applied or self.skips or (self.matters and not self.is_scaled)

    @property
    def site(self) -> Site:
        return self.finding.site


@dataclass
class Candidates:
    """Keeps the first of each op and place."""

    unexplained: str | None = None  # where NaN first came in from outside the trace
    _count: int = 0
    _seen: dict[Site, Candidate] = field(default_factory=dict)
    _mattered: dict[tuple[Site, bool], Candidate] = field(default_factory=dict)
    # Results that nothing has read yet, such as a loss, and whether each is non-finite there.
    _ends: dict[int, dict[Candidate, bool]] = field(default_factory=dict)

    def add(self, candidate: Candidate) -> Candidate:
        candidate.number = self._count = self._count + 1
        if not candidate.is_internal:
            self._seen.setdefault(candidate.site, candidate)
        return candidate

    def confirm(
        self, candidate: Candidate, non_finite: bool = True, in_weights: bool = False
    ) -> None:
        candidate.matters = True
        candidate.skips |= candidate.is_scaled and non_finite
        candidate.applied |= in_weights and (non_finite or not candidate.skips)
        key = candidate.site, candidate.is_fault
        known = self._mattered.get(key)
        if known is None or known.is_fault != candidate.is_fault or candidate.number < known.number:
            self._mattered[key] = candidate

    def hold(self, end: int, candidates: dict[Candidate, bool]) -> None:
        """Counts these candidates as faults, unless `release` is called for the same result."""
        self._ends[end] = candidates
        if len(self._ends) > _MOST_ENDS:
            for candidate, non_finite in self._ends.pop(next(iter(self._ends))).items():
                self.confirm(candidate, non_finite)

    def release(self, end: int) -> None:
        self._ends.pop(end, None)

    def release_all(self) -> None:
        self._ends.clear()

    def findings(self) -> list[Finding]:
        return _first_of_each_site(self._faults_and_skips()[0])

    def skips(self) -> list[Finding]:
        return _first_of_each_site(self._faults_and_skips()[1])

    def harmless(self) -> list[Finding]:
        named = {candidate.site for verdict in self._faults_and_skips() for candidate in verdict}
        return [candidate.finding for site, candidate in self._seen.items() if site not in named]

    def _faults_and_skips(self) -> tuple[set[Candidate], set[Candidate]]:
        """Returns the faults, and the candidates that only make a scaler skip a step."""
        held = [pair for candidates in self._ends.values() for pair in candidates.items()]
        mattered = {*self._mattered.values(), *(candidate for candidate, _ in held)}
        skips = {s for s in mattered if s.skips} | {s for s, bad in held if bad and s.is_scaled}
        skips = {candidate for candidate in skips if not candidate.applied}
        return mattered - skips, skips


def _first_of_each_site(candidates: set[Candidate]) -> list[Finding]:
    first: dict[Site, Finding] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.number):
        first.setdefault(candidate.site, candidate.finding)
    return list(first.values())
