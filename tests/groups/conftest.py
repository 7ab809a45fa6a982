import pytest

from abnkit.ops.groups import FAMILY
from tests.conftest import BEST, GPU, NATIVE, family_fixture

_OTHER_CPUS = [pytest.param(name, marks=pytest.mark.exhaustive) for name in NATIVE[1:]]
backend = family_fixture(FAMILY, BEST, *_OTHER_CPUS, "emulated", *GPU, "reference")
native = family_fixture(FAMILY, BEST, *_OTHER_CPUS, "emulated", *GPU)
hardware = family_fixture(FAMILY, BEST, *_OTHER_CPUS, *GPU, "reference")  # too large to emulate
best = family_fixture(FAMILY, BEST)
best_or_gpu = family_fixture(FAMILY, BEST, *GPU)
emulated = family_fixture(FAMILY, "emulated")
