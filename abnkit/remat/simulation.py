"""Simulates backward on sizes and costs, and turns what happened into a schedule.

Over the limit it evicts the value with the least replay time per byte and step of waiting, as in
Dynamic Tensor Rematerialization (Kirisame et al., 2021). The schedule then frees each value at
its last use, however much later it was evicted.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

from abnkit.remat.graph import APPROXIMATION, Graph, Phase, Schedule

MOST_FORWARDS = 4  # a schedule that replays more than this many forward passes is thrashing
# The cost of evicting a value counts at most this many neighbours that are not in memory. That
# keeps planning linear in depth.
_HORIZON = 96


class Weighting(NamedTuple):
    spread: float  # how much a neighbour's cost counts, if it will be recomputed anyway
    reach: float  # the exponent of the number of steps until a value's next use


class _Stay:
    """Records one stretch of time in which a value is in memory."""

    __slots__ = ("is_kept", "last", "value")

    def __init__(self, value: int, is_kept: bool) -> None:
        self.value, self.is_kept, self.last = value, is_kept, -1


class _Thrashing(Exception):
    pass


def simulate(graph: Graph, limit: float, weighting: Weighting) -> Schedule | None:
    """Returns a schedule, or None if it would replay too much. It may exceed the limit."""
    try:
        return _Simulation(graph, limit, weighting).run()
    except _Thrashing:
        return None


class _Simulation:
    def __init__(self, graph: Graph, limit: float, weighting: Weighting) -> None:
        self.graph, self.limit, self.weighting = graph, limit, weighting
        self.sizes, entries = graph.sizes, graph.entries
        self.costs = [estimate.seconds for estimate in graph.estimates]
        self.sources = [entry.sources or () for entry in entries]
        # Each value has a list of the steps that will still need it, with the next one last.
        self.wanted: list[list[int]] = [[] for _ in entries]
        for step, value in graph.saved:
            self.wanted[value].append(step)
        self.claims = list(graph.claims)
        self.live = {
            value: _Stay(value, is_kept=True)
            for value, entry in enumerate(entries)
            if self.claims[value] and value not in graph.overwritten and entry.op != APPROXIMATION
        }
        self.stays = list(self.live.values())
        self.total = sum(self.sizes[value] for value in self.live)
        self.is_evictable = [entry.sources is not None and entry.size > 0 for entry in entries]
        self.pins = [0] * len(entries)
        # Prices mostly rise, so an entry is a lower bound that is checked when it comes up.
        self.heap = [(0.0, value, 0) for value in self.live if self.is_evictable[value]]
        self.stamps = [0] * len(entries)
        # Each entry is a step, and the value that is being made or -1.
        self.moments: list[tuple[int, int]] = []
        self.allowance = MOST_FORWARDS * sum(self.costs)
        self.step = 0
        # Values so small that all of them together are negligible are not worth a replay.
        ascending = sorted(self.sizes[value] for value in self.live)
        negligible = bisect(list(accumulate(ascending)), limit / 100)
        self.least_size = ascending[negligible] if negligible < len(ascending) else 0

    def run(self) -> Schedule:
        for step, always, gradients, adds in self.graph.overheads:
            self.step, needs = step, self.graph.needs.get(step, ())
            for value in needs:
                if value not in self.live:
                    self.make(value, always + gradients)
                self.pins[value] += 1
            self.make_room(always + gradients + adds)
            for value in needs:
                self.wanted[value].pop()
                self.used(value)
            for value in needs:
                if not self.wanted[value]:
                    self.release(value)
            self.moments.append((self.step, -1))
        return self.schedule()

    def make(self, target: int, overhead: int) -> None:
        live, stack = self.live, [(target, 0)]
        while stack:
            value, done = stack.pop()
            sources = self.sources[value]
            if done:
                self.pins[sources[done - 1]] += 1
            if done < len(sources):
                stack.append((value, done + 1))
                if sources[done] not in live:
                    stack.append((sources[done], 0))
                continue
            self.allowance -= self.costs[value]
            if self.allowance < 0:
                raise _Thrashing
            over = self.graph.entries[value].overwrites
            reuses = over >= 0 and self.claims[over] == 1 and self.is_evictable[over]
            size = 0 if reuses else self.sizes[value]
            self.make_room(overhead + size + self.graph.workspaces[value])
            for source in sources:
                self.used(source)
            if reuses:
                self.evict(over)
            live[value] = stay = _Stay(value, is_kept=False)
            self.stays.append(stay)
            self.total += self.sizes[value]
            self.moments.append((self.step, value))

    def used(self, value: int) -> None:
        self.live[value].last = len(self.moments)
        self.pins[value] -= 1
        if self.is_evictable[value] and not self.pins[value]:
            self.stamps[value] += 1
            heappush(self.heap, (0.0, value, self.stamps[value]))

    def release(self, value: int) -> None:
        stack = [value]
        while stack:
            self.claims[value := stack.pop()] -= 1
            if not self.claims[value]:
                stack += self.sources[value]
                if value in self.live:
                    self.evict(value)

    def evict(self, value: int) -> None:
        del self.live[value]
        self.total -= self.sizes[value]

    def make_room(self, extra: int) -> None:
        heap = self.heap
        while self.total + extra > self.limit and heap:
            _, value, stamp = heappop(heap)
            if stamp != self.stamps[value] or value not in self.live or self.pins[value]:
                continue
            regret = self.regret(value)
            if heap and regret > 1.05 * heap[0][0]:
                heappush(heap, (regret, value, stamp))
            elif not regret or self.sizes[value] >= self.least_size:
                self.evict(value)

    def regret(self, value: int) -> float:
        """Returns the cost of evicting a value.

        That is the time to recompute it, divided by its size and by the wait until its next use.
        """
        (spread, reach), wanted, costs = self.weighting, self.wanted, self.costs
        ahead = self.missing(value, self.graph.readers)
        steps = [wanted[other][-1] for other in (value, *ahead) if wanted[other]]
        if not steps and len(ahead) < _HORIZON:
            return 0.0
        price = costs[value] + spread * sum([costs[other] for other in ahead])
        for other in self.missing(value, self.sources):
            price += costs[other] * (spread if wanted[other] else 1)
        wait = self.step - max(steps, default=self.step) + 1
        return float(price / self.sizes[value] / wait**reach)

    def missing(self, start: int, edges: Sequence[Sequence[int]]) -> set[int]:
        live, claims, found, queue = self.live, self.claims, set[int](), [start]
        for value in queue:
            for other in edges[value]:
                if other not in live and claims[other] and other not in found:
                    found.add(other)
                    queue.append(other)
            if len(found) >= _HORIZON:
                break
        return found

    def schedule(self) -> Schedule:
        stays = [stay for stay in self.stays if stay.last >= 0]
        replayed = frozenset(stay.value for stay in stays if not stay.is_kept)
        drops = defaultdict(list)
        for stay in stays:
            if stay.value in replayed:
                drops[stay.last].append(stay.value)
        phases, replays = [], []
        for moment, (step, value) in enumerate(self.moments):
            spent = tuple(drops.get(moment, ()))
            if value >= 0:
                replays.append((value, spent))
            elif replays or spent:
                phases.append(Phase(step, tuple(replays), spent))
                replays = []
        return Schedule(frozenset(s.value for s in stays if s.is_kept), replayed, tuple(phases))
