"""`abnkit doctor` lists the engine's build, and checks it."""

import re

import abnkit
from abnkit.cli import main
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import engine_spec
from abnkit.remat import engine


def test_the_engine_is_listed_and_fuses_in_its_check(best, monkeypatch, capsys):
    models, convert = [], abnkit.convert
    monkeypatch.setattr(abnkit, "convert", lambda model: models.append(model) or convert(model))
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert f"{engine_spec().key}/build.log\n" in out and re.search("engine +passed", out)
    assert {site.pattern for model in models for site in abnkit.summary(model).sites} == {
        "norm + elu"
    }


def test_a_wrong_gradient_from_the_engine_fails(best, monkeypatch, capsys):
    def wrongly_converted(model, convert=abnkit.convert):
        model[2].weight.register_hook(lambda grad: grad * 1.001)
        return convert(model)

    monkeypatch.setattr(abnkit, "convert", wrongly_converted)
    assert main(["doctor"]) == 1
    assert re.search(r"engine +FAILED: the gradient of 2\.weight", capsys.readouterr().out)


def test_a_missing_engine_is_explained(best, monkeypatch, capsys):
    monkeypatch.setattr(engine, "library", None)
    monkeypatch.setattr(engine, "failure", BuildError("Python.h is missing"))
    assert main(["doctor"]) == 0
    assert re.search("engine +none.*Python.h is missing", capsys.readouterr().out)
