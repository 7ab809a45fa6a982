"""Sorts tests into the tiers of `make check`, `make test` and `make test-full`."""

import re
import zlib

import pytest

BACKEND_FIXTURES = ("backend", "native", "best", "best_or_gpu", "emulated", "asynchronous", "card")
# These start processes, compilers or kernels of Jupyter, or train.
SLOW_FILES = re.compile(
    r"tests/(cli|emulation|gpu|jit|lab|sync)/|test_(docs|distributed|properties|tracing|training)\.py"
)
SLOW_NAMES = re.compile(r"compil|distributed|opcheck|resnet50|gradcheck|over_two_to_the_31")


def sort_into_tiers(items, best, thinned):
    """The `thinned` backends run the first of a test's combinations, and a quarter of the rest."""
    seen = set()
    for item in items:
        test, _, case = item.nodeid.partition("[")
        path, _, name = test.partition("::")
        values = getattr(getattr(item, "callspec", None), "params", {}).items()
        backend = next((v for k, v in values if k in BACKEND_FIXTURES), best)
        if backend != best or SLOW_FILES.search(path) or SLOW_NAMES.search(name):
            item.add_marker(pytest.mark.slow)
        if backend in thinned and (test, backend) in seen and zlib.crc32(case.encode()) % 4:
            item.add_marker(pytest.mark.exhaustive)
        seen.add((test, backend))
