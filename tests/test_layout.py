"""Rules of the code's layout that import-linter does not check."""

import re
from collections import Counter

from tests.processes import ROOT

SOURCES = [path for path in (ROOT / "abnkit").rglob("*.py") if path.parent.name != "compat"]


def test_no_two_classes_share_a_name():
    names = Counter(
        n for path in SOURCES for n in re.findall(r"^class (\w+)", path.read_text(), re.M)
    )
    assert names and not [name for name, count in names.items() if count > 1]


def test_the_lab_has_no_loose_file():
    assert [path.name for path in (ROOT / "abnkit/lab").glob("*.py")] == ["__init__.py"]
