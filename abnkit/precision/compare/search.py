"""Searches for a small set of modules that makes a step accurate when kept in float32."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

_MOST_PATTERNS = 8
_MOST_THINNED = 8  # A larger set is returned whole, since trying without each module takes a step.


def smallest_cure(
    candidates: Sequence[str], cures: Callable[[frozenset[str]], bool]
) -> list[str] | None:
    """Tries the modules that have one role in repeated blocks first, and then any modules.

    `candidates` are all the modules that run, the likeliest first. "" is the whole model. `cures`
    runs a step with some modules in float32, and tells whether it was accurate.
    """
    if cures(frozenset()):
        return []
    ranked = [name for name in candidates if name]
    # Keeping one more module can undo a cure, since its result is cast back to 16 bits.
    groups = [*patterns_among(ranked).values()][:_MOST_PATTERNS]
    enough = next((names for names in groups if cures(frozenset(names))), None)
    if enough is not None and len(enough) > _MOST_THINNED:
        return enough
    sizes = [2**power for power in range(len(ranked).bit_length())] + [len(ranked)]
    tries = [*(ranked[:size] for size in sizes), [""]]
    enough = enough or next((names for names in tries if cures(frozenset(names))), None)
    if enough is None:
        return None
    chosen = frozenset(_needed(enough, frozenset(), cures))
    for name in sorted(chosen):
        others = chosen - {name}
        chosen = others | _narrowed(name, others, ranked, cures)
    while spare := next((name for name in sorted(chosen) if cures(chosen - {name})), None):
        chosen -= {spare}
    return sorted(chosen)


def patterns_among(names: Sequence[str]) -> dict[str, list[str]]:
    """Groups the modules that have one role in repeated blocks, under a pattern like "*.wo"."""
    groups = defaultdict(list)
    for name in names:
        if role := re.search(r"\.[^.\d][^.]*(\.\d+)*$", name):
            groups[f"*{role[0]}"].append(name)
    return {pattern: group for pattern, group in groups.items() if len(group) > 1}


def _needed(
    names: list[str], others: frozenset[str], cures: Callable[[frozenset[str]], bool]
) -> list[str]:
    """Returns the `names` that a cure needs besides `others`. It drops the unlikeliest first."""
    size = max(len(names) // 2, 1)
    while True:
        for start in reversed(range(0, len(names), size)):
            rest = names[:start] + names[start + size :]
            if cures(others.union(rest)):
                names = rest
        if size == 1:
            return names
        size //= 2


def _narrowed(
    name: str, others: frozenset[str], ranked: list[str], cures: Callable[[frozenset[str]], bool]
) -> frozenset[str]:
    """Returns modules inside `name` that cure the step as well as it does, or else `name`."""
    inside = [other for other in ranked if _holds(name, other)]
    parts = [part for part in inside if not any(_holds(other, part) for other in inside)]
    if not parts or not cures(others.union(parts)):
        return frozenset([name])
    chosen = frozenset(_needed(parts, others, cures))
    for part in sorted(chosen):
        rest = chosen - {part}
        chosen = rest | _narrowed(part, others | rest, inside, cures)
    return frozenset([name]) if chosen == set(parts) and len(parts) > 1 else chosen


def _holds(outer: str, inner: str) -> bool:
    return inner.startswith(f"{outer}.") if outer else bool(inner)
