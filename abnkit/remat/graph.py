"""Describes a recorded forward pass, and computes the memory that a schedule takes on it.

A value is one version of one storage, and is known by its index. A step is an autograd node's
number: backward runs the steps in descending order.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

# Until it is measured, a loss that is not recorded is assumed to need this many times the size of
# the model's outputs.
LOSS_OUTPUTS = 4
APPROXIMATION = "unpack"  # This op unpacks 8 bits, and only backward runs it.
# These cached properties of a graph do not depend on its corrections.
_UNCORRECTED = {
    "sizes",
    "claims",
    "readers",
    "freed_in_forward",
    "needs",
    "estimated_overheads",
    "_stock",
}


class Origin(NamedTuple):
    """Describes the op that made a value."""

    op: str
    step: int
    size: int
    sources: tuple[int, ...] | None  # the values that its replay reads, or None if it has no replay
    overwrites: int  # the source that its replay writes over, or -1
    reads: tuple[int, ...]  # the values that its op read in forward
    gradients: tuple[int, ...]  # the values in `reads` that need a gradient
    copied: int  # bytes of weights, buffers and inputs that its replay keeps


class Estimate(NamedTuple):
    """Holds the time and memory that a value's op is expected to take, besides its result."""

    seconds: float = 0.0
    workspace: int = 0
    backward_workspace: int = 0  # includes the gradients of the op's weights
    passes_gradient: bool = False  # its inputs get its own gradient, or views of it
    others: int = 0  # bytes of the op's other results, which a replay makes too
    # the values that stock ops would save in place of a fused op
    stock_saves: tuple[int, ...] | None = None
    # the bytes that they would also save, of tensors that the fused op never makes
    stock_extra: int = 0
    stock_workspace: int = 0  # the workspace that their backward would need beyond the fused op's
    module: str = ""


class Corrections(NamedTuple):
    """Holds the differences between the allocator's counts and the estimates."""

    workspaces: Sequence[int] = ()  # each value's measured workspace, which replaces its estimate
    forward: Mapping[int, int] = {}  # the extra bytes in use while forward makes each value
    # This maps a step to the extra bytes that are held then, and those that its node adds.
    backward: Mapping[int, tuple[int, int]] = {}


class Phase(NamedTuple):
    """Lists what backward makes and frees when it comes to a step."""

    step: int
    # Each entry is a value to replay, and the values to free once it is made.
    replays: tuple[tuple[int, tuple[int, ...]], ...]
    drops: tuple[int, ...]  # the values to free when the step is done


class Schedule(NamedTuple):
    kept: frozenset[int]  # the values that are in memory when forward ends
    # the values that backward makes again. Any other is freed with its last reference.
    replayed: frozenset[int]
    phases: tuple[Phase, ...]


class Snapshot(NamedTuple):
    total: int
    step: int
    value: int  # the value that is being made, or -1 while the step's node runs
    gradients: int
    workspace: int
    held: set[int]  # the values in memory; the next snapshot changes this same set


@dataclass(frozen=True)
class Graph:
    entries: list[Origin]
    estimates: list[Estimate]
    saved: tuple[tuple[int, int], ...]  # the (step, value) pairs that autograd saved, ascending
    overwritten: frozenset[int]  # the values that an op wrote over, so forward cannot keep them
    escaped: frozenset[int]  # the values that other code holds throughout, whatever the schedule
    outputs: frozenset[int]  # the escaped values that the model returns
    untracked: int  # the bytes that other code holds in tensors that were not recorded
    # This maps a value to the last value that was made while other code still held it.
    lifetimes: Mapping[int, int]
    loss: int = 0  # bytes that the loss adds at its peak, where that is known
    corrections: Corrections = field(default_factory=Corrections)

    @classmethod
    def of_trace(cls, trace: Any) -> "Graph":
        """Reads what the engine has recorded."""
        origins, estimates, saved, *sets, untracked, lifetimes = trace.fields()
        overwritten, escaped, outputs, fixed = map(frozenset[int], sets)
        entries = [Origin(*fields) for fields in origins]
        for index, entry in enumerate(entries):
            if index in escaped:
                entries[index] = entry._replace(sources=None)
            elif index in fixed:
                entries[index] = entry._replace(sources=None, copied=0)
            elif entry.sources and not escaped.isdisjoint(entry.sources):
                sources = tuple(source for source in entry.sources if source not in escaped)
                entries[index] = entry._replace(sources=sources)
        needs = tuple(need for need in saved if need[1] not in escaped)
        overwritten -= fixed
        return cls(
            entries, estimates, needs, overwritten, escaped, outputs, untracked, dict(lifetimes)
        )

    def corrected(self, corrections: Corrections) -> "Graph":
        graph = replace(self, corrections=corrections)
        vars(graph).update({name: vars(self)[name] for name in _UNCORRECTED & vars(self).keys()})
        return graph

    def has_shape_of(self, other: "Graph") -> bool:
        """Whether both graphs have the same structure, so that they can share a schedule."""
        return (
            (self.saved, self.overwritten) == (other.saved, other.overwritten)
            and len(self.entries) == len(other.entries)
            and all(a[3:5] == b[3:5] for a, b in zip(self.entries, other.entries, strict=True))
        )

    @cached_property
    def sizes(self) -> list[int]:
        return [entry.size for entry in self.entries]

    @cached_property
    def workspaces(self) -> list[int]:
        """Gives the bytes that making each value takes, besides the value itself."""
        found = self.corrections.workspaces or [e.workspace for e in self.estimates]
        return [size + e.others for size, e in zip(found, self.estimates, strict=True)]

    @cached_property
    def claims(self) -> list[int]:
        """Counts each value's users: backward itself, and each value that may be made from it."""
        claims = [0] * len(self.entries)
        for _, value in self.saved:
            claims[value] = 1
        for value in reversed(range(len(claims))):
            for source in (self.entries[value].sources or ()) if claims[value] else ():
                claims[source] += 1
        return claims

    @cached_property
    def readers(self) -> list[list[int]]:
        """Lists, for each value, the values whose replays read it."""
        readers: list[list[int]] = [[] for _ in self.entries]
        for value, entry in enumerate(self.entries):
            for source in entry.sources or ():
                readers[source].append(value)
        return readers

    @cached_property
    def freed_in_forward(self) -> dict[int, list[int]]:
        """Lists, for each value, those that the model's code lets go of once it is made."""
        last_read = {v: index for index, entry in enumerate(self.entries) for v in entry.reads}
        freed = defaultdict(list)
        for value in range(len(self.entries)):
            freed[max(last_read.get(value, value), self.lifetimes.get(value, 0))].append(value)
        return dict(freed)

    @cached_property
    def needs(self) -> dict[int, list[int]]:
        needs = defaultdict(list)
        for step, value in self.saved:
            needs[step].append(value)
        return dict(needs)

    @cached_property
    def overheads(self) -> list[tuple[int, int, int, int]]:
        """Lists the memory that no schedule changes, for each step in backward's order.

        That is the step, the bytes that are always held, the gradients that wait for it, and the
        bytes that it adds while it runs. The first is the loss.
        """
        rows, corrections = [], self.corrections.backward
        for step, held, gradients, adds in self.estimated_overheads:
            more_held, more_added = corrections.get(step, (0, 0))
            rows.append((step, held + more_held, gradients, adds + more_added))
        return rows

    @cached_property
    def estimated_overheads(self) -> list[tuple[int, int, int, int]]:
        entries, sizes = self.entries, self.sizes
        made, fed = defaultdict(list), defaultdict[int, set[int]](set)
        for value, entry in enumerate(entries):
            made[entry.step].append(value)
            fed[entry.step].update(v for v in entry.gradients if entries[v].step < entry.step)
        steps = sorted(made.keys() | self.needs.keys(), reverse=True)
        held = self.untracked + sum(sizes[v] for v in self.escaped) + sum(e.copied for e in entries)
        waiting, gradients = set(self.outputs), sum(sizes[v] for v in self.outputs)
        rows = [(max(steps, default=0) + 1, held, 0, self.loss or LOSS_OUTPUTS * gradients)]
        for step in steps:
            estimates = [self.estimates[value] for value in made[step]]
            adds = max((estimate.backward_workspace for estimate in estimates), default=0)
            if not any(estimate.passes_gradient for estimate in estimates):
                adds += sum(sizes[v] for v in fed[step])
            runs = fed[step] or step in self.needs or not waiting.isdisjoint(made[step])
            rows.append((step, held, gradients, adds if runs else 0))
            gradients += sum(sizes[v] for v in fed[step] - waiting)
            waiting |= fed[step]
            gradients -= sum(sizes[v] for v in made[step] if v in waiting)
            held -= sum(entries[v].copied for v in made[step])
        return rows

    @cached_property
    def floor(self) -> int:
        """Gives the most that any one step needs at once, below which no schedule can go."""
        return max(
            always + gradients + adds + sum(self.sizes[v] for v in self.needs.get(step, ()))
            for step, always, gradients, adds in self.overheads
        )

    @cached_property
    def stock_peak(self) -> int:
        """Gives the peak that the unconverted model would have."""
        # The stock model would not have the temporaries of abnkit's kernels.
        fused = {v for v, estimate in enumerate(self.estimates) if estimate.stock_saves is not None}
        forward = {v: size for v, size in self.corrections.forward.items() if v not in fused}
        stock = self._stock.corrected(self.corrections._replace(forward=forward))
        return stock.peak(Schedule(frozenset(value for _, value in stock.saved), frozenset(), ()))

    @cached_property
    def _stock(self) -> "Graph":
        fused = {
            entry.step: estimate.stock_saves
            for entry, estimate in zip(self.entries, self.estimates, strict=True)
            if estimate.stock_saves is not None
        }
        entries = [
            entry._replace(sources=None, copied=estimate.stock_extra)
            for entry, estimate in zip(self.entries, self.estimates, strict=True)
        ]
        # Stock would save the exact value in place of its 8-bit approximation.
        saved = [
            (step, entries[value].reads[0] if entries[value].op == APPROXIMATION else value)
            for step, value in self.saved
            if step not in fused
        ]
        saved += [(step, value) for step, values in fused.items() for value in values]
        saved = [(step, value) for step, value in saved if value not in self.escaped]
        estimates = [
            e._replace(backward_workspace=e.backward_workspace + e.stock_workspace)
            if e.stock_workspace
            else e
            for e in self.estimates
        ]
        return replace(self, entries=entries, estimates=estimates, saved=tuple(saved))

    def peak(self, schedule: Schedule) -> int:
        return max(moment.total for moment in self.moments(schedule))

    def seconds(self, schedule: Schedule) -> float:
        phases = schedule.phases
        return sum(self.estimates[v].seconds for phase in phases for v, _ in phase.replays)

    def moments(self, schedule: Schedule) -> Iterator[Snapshot]:
        yield from self.forward_moments(schedule.kept)
        yield from self.backward_moments(schedule)

    def backward_moments(self, schedule: Schedule) -> Iterator[Snapshot]:
        sizes, phases = self.sizes, {phase.step: phase for phase in schedule.phases}
        freed = self._freed_by_step(schedule)
        held, total = set(schedule.kept), sum(sizes[v] for v in schedule.kept)
        for step, always, gradients, adds in self.overheads:
            _, replays, drops = phases.get(step, (step, (), ()))
            for value, spent in replays:
                work, over = self.workspaces[value], self.entries[value].overwrites
                held.add(value)
                total += sizes[value]
                reused = sizes[over] if over in spent else 0
                level = always + total + gradients + work - reused
                yield Snapshot(level, step, value, gradients, work, held)
                held.difference_update(spent)
                total -= sum(sizes[v] for v in spent)
            yield Snapshot(always + total + gradients + adds, step, -1, gradients, adds, held)
            for value in (*drops, *freed.get(step, ())):
                held.remove(value)
                total -= sizes[value]

    def _freed_by_step(self, schedule: Schedule) -> dict[int, list[int]]:
        """Lists the kept values that go at each step, which is when nothing needs them any more."""
        last = dict(sorted(((value, step) for step, value in self.saved), reverse=True))
        for value in sorted(schedule.replayed, reverse=True):
            for source in self.entries[value].sources or ():
                last[source] = min(last.get(source, last[value]), last[value])
        freed = defaultdict(list)
        for value in schedule.kept - schedule.replayed:
            freed[last[value]].append(value)
        return freed

    def forward_moments(self, kept: frozenset[int]) -> Iterator[Snapshot]:
        # Until there is a plan, the tape holds each source that cannot be made again.
        sources = {v for v, e in enumerate(self.entries) if e.sources is None and self.claims[v]}
        stays, held, total = kept | self.escaped | sources, set(), 0
        corrections = self.corrections.forward
        for value, entry in enumerate(self.entries):
            if entry.op != APPROXIMATION:
                held.add(value)
                total += entry.size + entry.copied
                work = self.workspaces[value] + corrections.get(value, 0)
                reused = entry.size if entry.overwrites >= 0 else 0
                yield Snapshot(total + work - reused, entry.step, value, 0, work, held)
            for freed in self.freed_in_forward.get(value, ()):
                if freed in held and freed not in stays:
                    held.remove(freed)
                    total -= self.sizes[freed]
