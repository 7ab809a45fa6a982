"""Random models against stock. ABNKIT_TEST_EXAMPLES sets how many."""

import copy
import os
from contextlib import contextmanager

import pytest
import torch

import abnkit
from tests.rewrite.programs import program, with_other_norms
from tests.rewrite.same import STRATEGIES, Block, assert_close, fused, images, pair, scrambled, step

EXAMPLES = int(os.environ.get("ABNKIT_TEST_EXAMPLES", "50"))


@contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {case}")
        raise


def stock_step(model, x, backward, run=None):
    """None where stock refuses the program. Then its state is put back."""
    state = copy.deepcopy(model.state_dict())
    try:
        return step(model, x, run, backward)
    except RuntimeError:
        model.load_state_dict(state)
        return None


@pytest.mark.parametrize(
    ("strategy", "mixed"), [*((strategy, False) for strategy in STRATEGIES), ("inplace", True)]
)
def test_converted(strategy, mixed, tmp_path):
    patterns, with_gradients = set(), 0
    for seed in range(EXAMPLES):
        torch.manual_seed(seed)
        model = program(seed, tmp_path)
        model = with_other_norms(model, seed) if mixed else model
        stock, converted = pair(model, strategy=strategy)
        abnkit.summary(converted)
        for training, backward in ((True, False), (False, False), (True, True), (False, True)):
            x = images(2, 4, 3, 3)
            if (expected := stock_step(stock.train(training), x, backward)) is None:
                continue
            with naming(f"{tmp_path}/program{seed}.py, {training=}, {backward=}"):
                assert_close(step(converted.train(training), x, backward=backward), expected)
            patterns.update(fused(converted).values())
            with_gradients += training and backward
    assert {"elu", "leaky_relu", "add relu", "add silu", "add leaky_relu"} <= patterns
    assert not mixed or {"prelu", "add prelu"} <= patterns
    assert with_gradients > EXAMPLES / 3


@pytest.mark.filterwarnings("ignore:abnkit cannot meet")
@pytest.mark.parametrize(("strategy", "budget"), [("recompute", "min"), ("inplace", 0.8)])
def test_under_a_budget(strategy, budget, tmp_path):
    """Two programs in a row, which leaves more to replay."""
    replayed = 0
    for seed in range(strategy == "inplace", EXAMPLES // 2, 2):
        torch.manual_seed(seed)
        model = Chained([program(seed, tmp_path), Block(), program(seed + 1000, tmp_path)])
        stock, planned = pair(model, strategy=strategy, budget=budget)
        for training in (True, True, False):
            x = images(2, 4, 3, 3)
            if (expected := stock_step(stock.train(training), x, True)) is None:
                continue
            with naming(f"{tmp_path}, programs {seed} and {seed + 1000}, {training=}"):
                assert_close(step(planned.train(training), x), expected)
        replayed += any(part.replays for part in abnkit.summary(planned).plan.modules)
    assert replayed > EXAMPLES / 16


class Chained(torch.nn.ModuleList):
    def forward(self, x):
        a, b, _ = self[0](x)
        return self[2](self[1](a.sin() * b.cos()))


def test_folded(tmp_path):
    outcomes = set()
    for seed in range(EXAMPLES):
        torch.manual_seed(seed)
        stock = scrambled(program(seed, tmp_path)).eval()
        folded = abnkit.fold(stock)
        for run in (None, lambda model, x: model.other(x), lambda model, x: model.head(x)):
            for x in (images(2, 4, 3, 3).abs(), -images(2, 4, 3, 3).abs()):
                if (expected := stock_step(stock, x, False, run)) is not None:
                    got = step(folded, x, run, backward=False)["outputs"]
                    with naming(f"{tmp_path}/program{seed}.py"):
                        assert_close(got, expected["outputs"])
        outcomes.update((n, type(folded.get_submodule(n))) for n in ("bn2", "unit.1"))
    assert len(outcomes) == 4  # each was merged in some program, and stayed in another
