from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Range, checked, checked_arguments, parameters_of


def study(
    *,
    dtype: str = "float32",
    dtypes: tuple[Literal["float16", "bfloat16"], ...] = ("float16",),
    level: Literal["O1", "O3-norms"] = "O1",
    bits: Literal[4, 8] | None = None,
    counts: Annotated[tuple[int, ...], Range(2), "values in a channel"] = (2,),
    learning_rate: "float" = 0.1,
    sync: bool = False,
    model: str = "resnet8",
    weights: Path | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: "NeverImported" = None,  # noqa: F821
):
    return dtypes, counts, progress


@pytest.mark.parametrize(
    ("key", "value", "name", "meant"),
    [
        *(("dtype", word, "dtype", "float16") for word in ("fp16", "Half", " FLOAT16", torch.half)),
        ("DTypes", "bf16", "dtypes", ("bfloat16",)),
        ("dtypes", ["half, BF16"], "dtypes", ("float16", "bfloat16")),
        ("level", "o3_Norms", "level", "O3-norms"),
        ("bits", "8", "bits", 8),
        ("bits", "None", "bits", None),
        ("counts", 7, "counts", (7,)),
        ("counts", ["1e3", 4.0, "528_392", "2, 100"], "counts", (1000, 4, 528392, 2, 100)),
        ("counts", np.array([2, 3]), "counts", (2, 3)),
        ("counts", str(2**53 + 1), "counts", (2**53 + 1,)),
        ("Learning-Rate", 1, "learning_rate", 1.0),
        ("sync", "Yes", "sync", True),
        ("sync", False, "sync", False),
        ("model", "My.Module:Net", "model", "My.Module:Net"),
        ("weights", "~/a,b.pt", "weights", Path.home() / "a,b.pt"),
        ("device", torch.device("cpu"), "device", "cpu"),
    ],
)
def test_values_as_people_write_them(key, value, name, meant):
    assert repr(checked_arguments(study, {key: value})) == repr({name: meant})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"cuonts": 2}, "unknown parameter 'cuonts'. Did you mean 'counts'"),
        ({"progress": 2}, "unknown parameter"),
        ({"dtype": "hafl"}, "Did you mean 'float16'"),
        ({"dtypes": "fp32"}, "Choose from float16, bfloat16"),
        ({"bits": 5}, "Choose from 4, 8"),
        ({"counts": 1}, "counts must be at least 2, got 1"),
        ({"counts": []}, "at least one value"),
        ({"counts": "65,504"}, "one number or several"),
        ({"counts": [[2]]}, "whole number"),
        ({"counts": 2.5}, "whole number"),
        ({"seed": True}, "whole number"),
        ({"seed": -1}, "seed must be from 0 to"),
        ({"learning_rate": "nan"}, "finite number"),
        ({"learning_rate": 10**400}, "finite number"),
        ({"learning_rate": None}, "finite number"),
        ({"sync": "maybe"}, "true or false"),
        ({"model": 50}, "must be text"),
        ({"weights": ""}, "must be a path"),
        ({"device": "cuda:99"}, "not available"),
        ({"seed": 1, "Seed": 2}, "given twice"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(InputError, match=message):
        checked_arguments(study, values)


def test_a_checked_run_keeps_its_signature():
    run = checked(study)
    assert run(dtypes="bf16", counts=3, progress=print) == (("bfloat16",), (3,), print)
    counts = parameters_of(run)["counts"]
    assert (counts.many, counts.kind, counts.help) == (True, int, "values in a channel")


def test_signatures_that_ask_too_much():
    def needs(*, model: str): ...

    def odd(*, table: dict[str, int]): ...

    with pytest.raises(InputError, match="model must be given"):
        checked_arguments(needs, {})
    with pytest.raises(TypeError, match="table"):
        parameters_of(odd)
