"""Sorts tests into the tiers of `make check`, `make test` and `make test-full`."""

import itertools
import re
from collections import defaultdict

import pytest

BACKEND_FIXTURES = (
    *("backend", "native", "hardware", "best", "best_or_gpu"),
    *("emulated", "asynchronous", "card"),
)
# These start processes, compilers or Jupyter kernels, or they train.
SLOW_FILES = re.compile(
    r"tests/(cli|emulation|gpu|jit|lab|sync)/|test_(docs|distributed|properties|tracing|training)\.py"
)
SLOW_NAMES = re.compile(
    r"compil|distributed|across_ranks|opcheck|resnet50|gradcheck|over_two_to_the_31"
)


def sort_into_tiers(items, best, variants):
    """Marks the tests that `make check` leaves out, and those that `make test` does too.

    `make test` runs every combination of a test's parameters on the `best` backend, and every pair
    of their values on the others. The `variants` share their sources with another backend, so
    they run each value once.
    """
    by_backend = defaultdict(list)
    for item in items:
        test = item.nodeid.partition("[")[0]
        path, _, name = test.partition("::")
        backend = next((v for k, v in _parameters(item).items() if k in BACKEND_FIXTURES), best)
        if backend != best or SLOW_FILES.search(path) or SLOW_NAMES.search(name):
            item.add_marker(pytest.mark.slow)
        if backend != best and not item.get_closest_marker("exhaustive"):
            by_backend[test, backend].append(item)
    for (_, backend), group in by_backend.items():
        needed = covering([_parameters(item) for item in group], 1 if backend in variants else 2)
        for index in set(range(len(group))) - needed:
            group[index].add_marker(pytest.mark.exhaustive)


def covering(cases, strength):
    """Returns the indices of a few cases in which any `strength` values occur together."""
    # Values may be unhashable, and pytest gives every case the same objects.
    uncovered = [
        set(itertools.combinations([(k, id(v)) for k, v in case.items()], min(strength, len(case))))
        for case in cases
    ]
    chosen = set()
    while any(uncovered):
        chosen.add(best := max(range(len(cases)), key=lambda index: len(uncovered[index])))
        covered = uncovered[best]
        uncovered = [combinations - covered for combinations in uncovered]
    return chosen


def _parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})
