"""Finds the quickest schedule within a limit, the one with the least peak, and those between."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from abnkit.remat.graph import Graph, Schedule
from abnkit.remat.simulation import Weighting, simulate

WEIGHTINGS = tuple(
    Weighting(*pair) for pair in ((0.3, 0.3), (1, 1), (0.1, 0), (0.1, 1), (1, 0.3), (0.3, 2))
)
_CLOSE = 1.02  # peaks within this ratio count as equal, and the quicker schedule wins


class Solution(NamedTuple):
    peak: int
    seconds: float
    schedule: Schedule
    weighting: Weighting
    limit: float  # the limit that the simulation was given


def quickest(
    graph: Graph, limit: float, known: Solution | None = None, present: Solution | None = None
) -> Solution:
    """Returns the quickest schedule within the limit, or the one with the least peak if none fits.

    `known` is a solution for a similar graph, which shortens the search. The result is no worse
    than `present`.
    """
    tried = _solutions(graph, math.inf, WEIGHTINGS[:1])
    if tried[0].peak <= limit:
        return tried[0]
    if limit >= (floor := graph.floor):
        for weightings in (() if known is None else (known.weighting,), WEIGHTINGS):
            tried += _solutions(graph, limit, weightings)
            if any(solution.peak <= limit for solution in tried):
                break
        else:  # what a schedule frees can differ a little from what its simulation did
            tried += _solutions(graph, max(floor, 0.93 * limit), WEIGHTINGS[:3])
    if not any(solution.peak <= limit for solution in tried):
        tried += _descent(graph, floor, min(s.peak for s in tried), known)
    tried += [present] if present else []
    least = min(solution.peak for solution in tried)
    enough = limit if least <= limit else _CLOSE * least
    return min((s for s in tried if s.peak <= enough), key=lambda s: (s.seconds, s.peak))


def frontier(graph: Graph, points: int = 12) -> list[Solution]:
    """Returns schedules from the highest peak to the least, each slower than the one before."""
    most, least = quickest(graph, graph.stock_peak), quickest(graph, 0)
    tried = [most, least]
    for point in range(1, points):
        limit = most.peak * (least.peak / max(most.peak, 1)) ** (point / points)
        tried += [s for s in _solutions(graph, limit, WEIGHTINGS) if s.peak >= least.peak]
    best: list[Solution] = []
    for solution in sorted(tried, key=lambda s: (s.peak, s.seconds)):
        if not best or solution.seconds < best[-1].seconds:
            if len(best) > 1 and solution.peak <= _CLOSE * best[-1].peak:
                best.pop()
            best.append(solution)
    return best[::-1]


def _solutions(graph: Graph, limit: float, weightings: Iterable[Weighting]) -> list[Solution]:
    schedules = ((simulate(graph, limit, weighting), weighting) for weighting in weightings)
    return [Solution(graph.peak(s), graph.seconds(s), s, w, limit) for s, w in schedules if s]


def _descent(graph: Graph, low: float, high: float, known: Solution | None) -> list[Solution]:
    """Bisects between a limit that may be too low and a peak that has been reached."""
    weightings = list(WEIGHTINGS[:3]) if known is None else [known.weighting]
    tried: list[Solution] = []
    limit = low = max(low, high / 1000)
    while high > _CLOSE * low:
        least = math.inf
        for weighting in tuple(weightings):
            tried += (found := _solutions(graph, limit, [weighting]))
            least = min([least, *(solution.peak for solution in found)])
            if least <= _CLOSE * limit:  # it is likely to do best at the next limit too
                weightings.sort(key=weighting.__ne__)
                break
        if least > _CLOSE * limit:
            low, high = limit, min(high, least)
        else:
            high = min(limit, least)
        limit = math.sqrt(low * min(high, 2 * low))
    if tried and known is None:
        tried += _solutions(graph, high, [w for w in WEIGHTINGS if w != weightings[0]])
    return tried
