"""Corrects a graph's model of memory by what the allocator gave out in a real step.

The model knows only the recorded tensors, and estimates the rest. Wherever the allocator's count
differs from it, the difference is added at that moment of the step, whatever has caused it: a
workspace, the loss, a checkpoint's segment, or a gradient that waits for a tied weight's other use.
"""

from collections import Counter
from itertools import groupby
from typing import Any, NamedTuple

from abnkit.remat.graph import Corrections, Graph, Schedule, Snapshot


class Readings(NamedTuple):
    """Holds the counts of `Meter` in kernels/engine/meter.h, in bytes above the step's start."""

    forward: list[tuple[int, int]]  # for each value, the peak since the last, and the workspace
    first: int  # before this value, forward kept other values than `held`
    held: list[int]  # the values that forward kept
    end: int | None  # the count when forward ended, or None if forward was not measured
    loss: int  # the peak from then until backward first asked for a saved tensor
    backward: list[list[int]]  # a step, its replays' peak, the count after them, and the next peak

    @classmethod
    def of(cls, readings: Any) -> "Readings":
        return cls(*readings.fields())


def after_forward(graph: Graph, readings: Readings, like: Graph | None) -> Graph:
    """Corrects a new graph, before its backward has run. `like` is a measured one of its shape."""
    if readings.end is not None:
        graph = _with_forward(graph, readings)
    if like is not None:
        # A difference may grow with the batch or not, so this assumes whichever takes more.
        pairs = zip(graph.sizes, like.sizes, strict=True)
        growth = max((new / old for new, old in pairs if old and new != old), default=1.0)
        backward = {
            step: (_scaled(held, growth), _scaled(added, growth))
            for step, (held, added) in like.corrections.backward.items()
        }
    elif readings.end is not None:
        # What forward has left in memory, and is no value, may stay there throughout.
        known = graph.overheads[0][1] + sum(
            graph.sizes[v] for v in {*readings.held} - graph.escaped
        )
        left, added = max(0, readings.end - known), _unforeseen_workspaces(graph)
        backward = {step: (left, added[step]) for step, *_ in graph.overheads}
    else:
        return graph
    return graph.corrected(graph.corrections._replace(backward=backward))


def after_backward(graph: Graph, schedule: Schedule, readings: Readings, only_up: bool) -> Graph:
    """Corrects a graph by a whole step's readings. With `only_up`, no estimate is lowered."""
    old = graph.corrections
    graph = _with_forward(graph, readings)
    new = graph.corrections._replace(backward=_backward(graph, schedule, readings))
    backward = {**old.backward, **new.backward}
    if not only_up:
        return graph.corrected(new._replace(backward=backward))
    for step, (held, added) in old.backward.items():
        most = max(held, backward[step][0])
        backward[step] = most, max(held + added, sum(backward[step])) - most
    forward = {v: max(size, old.forward.get(v, size)) for v, size in new.forward.items()}
    return graph.corrected(new._replace(forward=forward, backward=backward))


def _unforeseen_workspaces(graph: Graph) -> Counter[int]:
    """Guesses that an op which took more than its estimate in forward will do so in backward."""
    added, measured = Counter[int](), graph.corrections.workspaces
    for entry, estimate, workspace in zip(graph.entries, graph.estimates, measured, strict=True):
        added[entry.step] = max(added[entry.step], workspace - estimate.workspace)
    return added


def _scaled(size: int, growth: float) -> int:
    return int(max(size, size * growth))


def _with_forward(graph: Graph, readings: Readings) -> Graph:
    workspaces = [workspace for _, workspace in readings.forward]
    graph = graph.corrected(Corrections(workspaces))
    forward = {
        moment.value: readings.forward[moment.value][0] - moment.total
        for moment in graph.forward_moments(frozenset(readings.held))
        if moment.value >= readings.first
    }
    return graph.corrected(Corrections(workspaces, forward))


def _backward(graph: Graph, schedule: Schedule, readings: Readings) -> dict[int, tuple[int, int]]:
    """Returns the corrections of backward's steps.

    The allocator is read only at the steps that saved a tensor, so one reading covers several.
    """
    by_step: dict[int, list[int]] = {}
    for step, *counts in readings.backward:  # a graph that is retained can have several passes
        by_step[step] = list(map(max, counts, by_step.get(step, counts)))
    waiting = sorted(by_step)
    stretches: list[tuple[list[int] | None, list[Snapshot]]] = [([0, 0, readings.loss], [])]
    for step, moments in groupby(graph.backward_moments(schedule), lambda moment: moment.step):
        while waiting and waiting[-1] >= step:
            counts, (last, covered) = by_step[waiting.pop()], stretches[-1]
            if last is not None and not covered and len(stretches) > 1:
                stretches.pop()
                counts = list(map(max, counts, last))
            stretches.append((counts, []))
        if step in graph.needs and step not in by_step:  # this backward pass has left it out
            stretches.append((None, []))
        stretches[-1][1].extend(moments)
    corrections = {}
    for index, (measured, covered) in enumerate(stretches):
        nodes = [moment for moment in covered if moment.value < 0]
        if measured is None or not nodes:
            continue
        replay_peak, level, peak = measured
        held = level - (nodes[0].total - nodes[0].workspace) if index else 0
        if replays := [moment.total for moment in covered if moment.value >= 0]:
            held = max(held, replay_peak - max(replays))
        # Any of the nodes may have set the peak, and none has gone above it.
        missed = max(0, peak - held - max(node.total for node in nodes))
        corrections.update({n.step: (held, min(missed, peak - held - n.total)) for n in nodes})
    return corrections
