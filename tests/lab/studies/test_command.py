import json

import pytest

from abnkit.cli import main
from abnkit.cli.arguments import flag_of
from abnkit.lab.common.parameters import checked_arguments, other_spellings, parameters_of
from abnkit.lab.studies import STUDIES


def test_lists_the_studies(capsys):
    assert main(["overflow"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for line, (name, module) in zip(lines, STUDIES.items(), strict=False):
        assert line.split(maxsplit=1) == [name, module.__doc__.splitlines()[0]]
    assert len(lines) > len(STUDIES) >= 4


@pytest.mark.parametrize("name", STUDIES)
def test_every_parameter_is_a_flag_with_a_valid_default(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["overflow", name, "--help"])
    shown = capsys.readouterr().out
    defaults = {key: p.default for key, p in parameters_of(STUDIES[name].run).items()}
    assert checked_arguments(STUDIES[name].run, defaults) == defaults
    singular = {name: other for other, name in other_spellings(defaults).items() if name[-1] == "s"}
    assert all(flag_of(singular.get(key, key)) in shown for key in defaults)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sum-size", "--counts 70000 --counts 1e2 --means 3 --deviations 1"),
        ("counts", "--transports Replicas --counts 2049,200000"),
        ("running", "--steps 5 --momentum 1"),
        ("inversion", "--ratios 1 100 --slopes=0.1"),
    ],
)
def test_prints_a_table_and_writes_results(best, name, flags, tmp_path, capsys):
    words = ["overflow", name.upper(), "--dtypes", "Half", *flags.split(), "--out", str(tmp_path)]
    assert main(words) == 0
    assert "float16" in capsys.readouterr().out
    stored = json.loads((tmp_path / f"{name}.json").read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["format_version"]) == ("abnkit.overflow", 1)
    assert stored["settings"]["dtypes"] == ["float16"] and stored["environment"]["backend"] == best
    again = STUDIES[name].run(**stored["settings"]).rows()
    assert [row["method"] for row in again] == [row["method"] for row in stored["rows"]]
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sumsize", "Did you mean 'sum-size'"),
        ("sum-size --count 5", "Did you mean '--counts'"),
        ("sum-size --Counts=5", "as --counts"),
        ("sum-size --dtypes fp8", "Choose from float16, bfloat16"),
        ("counts --ranks 1", "ranks must be from 2 to 16"),
        ("running --momentum 2", "momentum must be from 0 to 1"),
    ],
)
def test_bad_input_writes_nothing(words, message, tmp_path, capsys):
    assert main(["overflow", *words.split(), "--out", str(tmp_path / "new")]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
