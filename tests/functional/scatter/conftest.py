from importlib.util import find_spec

import pytest

from abnkit.ops.scatter import FAMILY
from tests.conftest import BEST, GPU, NATIVE, family_fixture

# The GPU command runs where there is little but torch and pytest.
collect_ignore = [] if find_spec("hypothesis") else ["test_properties.py"]

backend = family_fixture(FAMILY, *NATIVE, "emulated", *GPU, "reference")
native = family_fixture(FAMILY, *NATIVE, "emulated", *GPU)
hardware = family_fixture(FAMILY, *NATIVE, *GPU, "reference")  # for tensors too large to emulate
best = family_fixture(FAMILY, BEST)
best_or_gpu = family_fixture(FAMILY, BEST, *GPU)
emulated = family_fixture(FAMILY, "emulated")
gpu = family_fixture(FAMILY, pytest.param("cuda", marks=pytest.mark.gpu))
