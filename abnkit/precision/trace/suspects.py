"""The ops that made non-finite values, and whether each has been excused."""

from dataclasses import dataclass, field

from abnkit.precision.trace.findings import Finding

# A run that has gone wrong repeats its faults at every step.
_MOST_SUSPECTS = 1000
_MOST_ALIKE = 8


@dataclass(eq=False)
class Suspect:
    finding: Finding
    may_be_a_mask: bool = False
    excused: bool = False
    convicted: bool = False  # whatever excuses it later

    @property
    def guilty(self) -> bool:
        return self.convicted or not self.excused

    @property
    def site(self) -> tuple[object, ...]:
        found = self.finding
        return found.kind, found.op, found.phase, found.module, found.source


@dataclass
class Suspects:
    all: list[Suspect] = field(default_factory=list)
    unexplained: str | None = None  # where NaN first came in from outside the trace

    def add(self, suspect: Suspect) -> Suspect:
        site = suspect.site
        self.all = [old for old in self.all if old.guilty or old.site != site]
        alike = sum(old.site == site for old in self.all)
        if alike < _MOST_ALIKE and len(self.all) < _MOST_SUSPECTS:
            self.all.append(suspect)
        return suspect

    def findings(self) -> list[Finding]:
        """The first of each op and place."""
        first: dict[tuple[object, ...], Finding] = {}
        for suspect in self.all:
            if suspect.guilty:
                first.setdefault(suspect.site, suspect.finding)
        return list(first.values())
