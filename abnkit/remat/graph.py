"""A recorded forward pass as sizes, costs and edges, and the memory that a schedule takes on it.

A value is one version of one storage, and is known by its index. A step is an autograd node's
number: backward runs the steps in descending order.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

# The loss is not recorded. Cross-entropy and squared error hold about this many outputs more.
LOSS_OUTPUTS = 3
APPROXIMATION = "unpack"  # the op of a value that only backward ever makes


class Origin(NamedTuple):
    """How a value came to be."""

    op: str
    step: int
    size: int
    sources: tuple[int, ...] | None  # what its replay reads; None if it cannot be replayed
    overwrites: int  # the source that its replay writes over, or -1
    reads: tuple[int, ...]  # what its op read in forward
    gradients: tuple[int, ...]  # those of them that need a gradient
    copied: int  # bytes of weights, buffers and inputs that its replay keeps


class Estimate(NamedTuple):
    """What a value's op costs, besides its result."""

    seconds: float = 0.0
    workspace: int = 0
    backward_workspace: int = 0  # with the gradients of its weights
    passes_gradient: bool = False  # its inputs get its own gradient, or views of it
    stock_saves: tuple[int, ...] | None = None  # of a fused op: what its stock ops would save
    stock_extra: int = 0  # and the bytes of what they would save that it never makes
    module: str = ""


class Phase(NamedTuple):
    """What backward does when it comes to a step."""

    step: int
    replays: tuple[tuple[int, tuple[int, ...]], ...]  # each value, and what can go once it is made
    drops: tuple[int, ...]  # what can go with the step


class Schedule(NamedTuple):
    kept: frozenset[int]  # when forward ends
    replayed: frozenset[int]  # the others are freed with the last thing that refers to them
    phases: tuple[Phase, ...]


class Snapshot(NamedTuple):
    total: int
    step: int
    gradients: int
    workspace: int
    held: set[int]  # changes with the next moment


@dataclass(frozen=True)
class Graph:
    entries: list[Origin]
    estimates: list[Estimate]
    saved: tuple[tuple[int, int], ...]  # step and value, ascending
    overwritten: frozenset[int]  # so forward cannot keep them
    escaped: frozenset[int]  # other code holds them throughout, so no schedule has to
    outputs: frozenset[int]  # those of them that the model returns
    untracked: int  # bytes that other code holds, and that are no value
    loss: int = 0  # bytes that the loss adds at its peak, where that is known

    @classmethod
    def of_trace(cls, trace: Any) -> "Graph":
        """Reads what the engine has recorded."""
        origins, estimates, saved, *sets, untracked = trace.fields()
        overwritten, escaped, outputs = map(frozenset[int], sets)
        entries = [Origin(*fields) for fields in origins]
        for index, entry in enumerate(entries):
            if index in escaped:
                entries[index] = entry._replace(sources=None)
            elif entry.sources and not escaped.isdisjoint(entry.sources):
                sources = tuple(source for source in entry.sources if source not in escaped)
                entries[index] = entry._replace(sources=sources)
        needs = tuple(need for need in saved if need[1] not in escaped)
        return cls(entries, estimates, needs, overwritten, escaped, outputs, untracked)

    def has_shape_of(self, other: "Graph") -> bool:
        """Whether a schedule of one is a schedule of the other."""
        return (
            (self.saved, self.overwritten) == (other.saved, other.overwritten)
            and len(self.entries) == len(other.entries)
            and all(a[3:5] == b[3:5] for a, b in zip(self.entries, other.entries, strict=True))
        )

    @cached_property
    def sizes(self) -> list[int]:
        return [entry.size for entry in self.entries]

    @cached_property
    def readers(self) -> list[list[int]]:
        """The values whose replays read each value."""
        readers: list[list[int]] = [[] for _ in self.entries]
        for value, entry in enumerate(self.entries):
            for source in entry.sources or ():
                readers[source].append(value)
        return readers

    @cached_property
    def needs(self) -> dict[int, list[int]]:
        needs = defaultdict(list)
        for step, value in self.saved:
            needs[step].append(value)
        return dict(needs)

    @cached_property
    def overheads(self) -> list[tuple[int, int, int, int]]:
        """For each step in backward's order, what no schedule changes.

        That is the step, the bytes that are always held, the gradients that wait for it, and the
        bytes that it adds while it runs. The first is the loss.
        """
        entries, sizes = self.entries, self.sizes
        made, fed = defaultdict(list), defaultdict[int, set[int]](set)
        for value, entry in enumerate(entries):
            made[entry.step].append(value)
            fed[entry.step].update(v for v in entry.gradients if entries[v].step < entry.step)
        steps = sorted(made.keys() | self.needs.keys(), reverse=True)
        held = self.untracked + sum(sizes[v] for v in self.escaped) + sum(e.copied for e in entries)
        waiting, gradients = set(self.outputs), sum(sizes[v] for v in self.outputs)
        rows = [(max(steps, default=0) + 1, held, 0, max(self.loss, LOSS_OUTPUTS * gradients))]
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
    def stock_peak(self) -> int:
        """Of the unconverted model."""
        fused = {
            entry.step: estimate.stock_saves
            for entry, estimate in zip(self.entries, self.estimates, strict=True)
            if estimate.stock_saves is not None
        }
        entries = [
            entry._replace(copied=estimate.stock_extra)
            for entry, estimate in zip(self.entries, self.estimates, strict=True)
        ]
        # An approximation made from 8 bits reads the exact value that it stands for.
        saved = [
            (step, entries[value].reads[0] if entries[value].op == APPROXIMATION else value)
            for step, value in self.saved
            if step not in fused
        ]
        saved += [(step, value) for step, values in fused.items() for value in values]
        saved = [(step, value) for step, value in saved if value not in self.escaped]
        stock = replace(self, entries=entries, saved=tuple(saved))
        everything = Schedule(frozenset(value for _, value in saved), frozenset(), ())
        return stock.peak(everything)

    def peak(self, schedule: Schedule) -> int:
        return max(moment.total for moment in self.moments(schedule))

    def seconds(self, schedule: Schedule) -> float:
        phases = schedule.phases
        return sum(self.estimates[v].seconds for phase in phases for v, _ in phase.replays)

    def moments(self, schedule: Schedule) -> Iterator[Snapshot]:
        yield from self._forward_moments(schedule.kept)
        sizes, phases = self.sizes, {phase.step: phase for phase in schedule.phases}
        freed = self._freed_by_step(schedule)
        held, total = set(schedule.kept), sum(sizes[v] for v in schedule.kept)
        for step, always, gradients, adds in self.overheads:
            _, replays, drops = phases.get(step, (step, (), ()))
            for value, spent in replays:
                work, over = self.estimates[value].workspace, self.entries[value].overwrites
                held.add(value)
                total += sizes[value]
                reused = sizes[over] if over in spent else 0
                yield Snapshot(
                    always + total + gradients + work - reused, step, gradients, work, held
                )
                held.difference_update(spent)
                total -= sum(sizes[v] for v in spent)
            yield Snapshot(always + total + gradients + adds, step, gradients, adds, held)
            for value in (*drops, *freed.get(step, ())):
                held.remove(value)
                total -= sizes[value]

    def _freed_by_step(self, schedule: Schedule) -> dict[int, list[int]]:
        """A value that is never replayed lives as long as anything that could be made from it."""
        last = dict(sorted(((value, step) for step, value in self.saved), reverse=True))
        for value in sorted(schedule.replayed, reverse=True):
            for source in self.entries[value].sources or ():
                last[source] = min(last.get(source, last[value]), last[value])
        freed = defaultdict(list)
        for value in schedule.kept - schedule.replayed:
            freed[last[value]].append(value)
        return freed

    def _forward_moments(self, kept: frozenset[int]) -> Iterator[Snapshot]:
        last_read = {v: index for index, entry in enumerate(self.entries) for v in entry.reads}
        stays, held, total = kept | self.escaped, set(), 0
        for value, entry in enumerate(self.entries):
            if entry.op == APPROXIMATION:
                continue
            held.add(value)
            total += entry.size + entry.copied
            work = self.estimates[value].workspace
            reused = entry.size if entry.overwrites >= 0 else 0
            yield Snapshot(total + work - reused, entry.step, 0, work, held)
            for read in (*entry.reads, value):
                if last_read.get(read, read) <= value and read in held and read not in stays:
                    held.remove(read)
                    total -= self.sizes[read]
