"""The ops that made non-finite values, and which of those values turned out to matter."""

from dataclasses import dataclass, field

from abnkit.precision.trace.findings import Finding

Site = tuple[object, ...]

_MOST_ENDS = 1000  # a run that has gone wrong repeats its faults at every step


@dataclass(eq=False)
class Suspect:
    finding: Finding
    may_be_a_mask: bool = False
    is_internal: bool = False  # the reference backend ranks channels by ratios that may be 0 / 0
    is_scaled: bool = False  # an overflow of a gradient that a loss scaler has enlarged
    number: int = 0
    matters: bool = False  # it reached the loss, an output, a statistic or a gradient
    skips: bool = False  # it is scaled and arrived non-finite, so that the scaler sees it
    applied: bool = False  # it reached a weight

    @property
    def guilty(self) -> bool:
        return self.applied or (self.matters and not self.skips)

    @property
    def settled(self) -> bool:
        """Whether only its non-finite values are still worth following."""
        return self.applied or self.skips or (self.matters and not self.is_scaled)

    @property
    def site(self) -> Site:
        return self.finding.site


@dataclass
class Suspects:
    """Keeps the first of each op and place."""

    unexplained: str | None = None  # where NaN first came in from outside the trace
    _count: int = 0
    _seen: dict[Site, Suspect] = field(default_factory=dict)
    _mattered: dict[tuple[Site, bool], Suspect] = field(default_factory=dict)
    # Results that nothing has read yet, such as a loss, and whether each is non-finite there.
    _ends: dict[int, dict[Suspect, bool]] = field(default_factory=dict)

    def add(self, suspect: Suspect) -> Suspect:
        suspect.number = self._count = self._count + 1
        if not suspect.is_internal:
            self._seen.setdefault(suspect.site, suspect)
        return suspect

    def convict(self, suspect: Suspect, non_finite: bool = True, in_weights: bool = False) -> None:
        suspect.matters = True
        suspect.skips |= suspect.is_scaled and non_finite
        suspect.applied |= in_weights and (non_finite or not suspect.skips)
        key = suspect.site, suspect.guilty
        known = self._mattered.get(key)
        if known is None or known.guilty != suspect.guilty or suspect.number < known.number:
            self._mattered[key] = suspect

    def hold(self, end: int, suspects: dict[Suspect, bool]) -> None:
        """They matter unless `release` follows."""
        self._ends[end] = suspects
        if len(self._ends) > _MOST_ENDS:
            for suspect, non_finite in self._ends.pop(next(iter(self._ends))).items():
                self.convict(suspect, non_finite)

    def release(self, end: int) -> None:
        self._ends.pop(end, None)

    def findings(self) -> list[Finding]:
        return _first_of_each_site(self._verdicts()[0])

    def skips(self) -> list[Finding]:
        return _first_of_each_site(self._verdicts()[1])

    def harmless(self) -> list[Finding]:
        named = {suspect.site for verdict in self._verdicts() for suspect in verdict}
        return [suspect.finding for site, suspect in self._seen.items() if site not in named]

    def _verdicts(self) -> tuple[set[Suspect], set[Suspect]]:
        """The guilty, and those that only make a scaler skip."""
        held = [pair for suspects in self._ends.values() for pair in suspects.items()]
        mattered = {*self._mattered.values(), *(suspect for suspect, _ in held)}
        skips = {s for s in mattered if s.skips} | {s for s, bad in held if bad and s.is_scaled}
        skips = {suspect for suspect in skips if not suspect.applied}
        return mattered - skips, skips


def _first_of_each_site(suspects: set[Suspect]) -> list[Finding]:
    first: dict[Site, Finding] = {}
    for suspect in sorted(suspects, key=lambda suspect: suspect.number):
        first.setdefault(suspect.site, suspect.finding)
    return list(first.values())
