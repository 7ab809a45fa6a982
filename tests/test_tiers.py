"""The cases that `make test` samples cover what they are meant to."""

import itertools

import pytest

from tests.tiers import covering


@pytest.mark.parametrize(("strength", "most"), [(1, 5), (2, 24)])
def test_covering(strength, most):
    values = {"a": range(5), "b": "wxyz", "c": (False, True), "d": (None, [], {})}
    cases = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
    chosen = [cases[index] for index in covering(cases, strength)]
    assert len(chosen) <= most
    for names in itertools.combinations(values, strength):
        for wanted in itertools.product(*(values[name] for name in names)):
            assert any(tuple(case[name] for name in names) == wanted for case in chosen)
