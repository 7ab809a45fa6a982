"""List or run the studies of how half precision breaks normalisation, or trace your own model."""

import argparse
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from abnkit.cli.arguments import add_device_and_out
from abnkit.cli.output import machine, print_written, shown_progress
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Parameter, checked_arguments, one_of, parameters_of
from abnkit.lab.studies import STUDIES

_NAMES = (*STUDIES, "trace")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # A study's flags are read only once it is chosen, so that other commands import no study.
    parser.add_argument(
        "study", nargs="?", metavar="STUDY", help=f"{', '.join(_NAMES)}; with none, lists them"
    )
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, metavar="...", help="see abnkit overflow STUDY --help"
    )


def run(options: argparse.Namespace) -> int:
    if options.study is None:
        for name in _NAMES:
            print(f"{name:<14}{_summary(_module(name))}")
        print("\nRun one with `abnkit overflow STUDY`. Add --help to see its parameters.")
        return 0
    name = one_of("study", options.study, _NAMES)
    module = _module(name)
    parser = argparse.ArgumentParser(
        prog=f"abnkit overflow {name}", description=_summary(module), allow_abbrev=False
    )
    if name == "trace":
        module.add_arguments(parser)
        return int(module.run(parser.parse_args(options.flags)))
    return _run_study(name, parser, options.flags)


def _module(name: str) -> ModuleType:
    return importlib.import_module("abnkit.cli.trace") if name == "trace" else STUDIES[name]


def _summary(module: ModuleType) -> str:
    return (module.__doc__ or "").partition("\n")[0]


def _run_study(name: str, parser: argparse.ArgumentParser, flags: list[str]) -> int:
    study = STUDIES[name].run
    parameters = parameters_of(study)
    for parameter in parameters.values():
        if parameter.name != "device":
            _add_flag(parser, parameter)
    add_device_and_out(parser)
    options, unknown = parser.parse_known_args(flags)
    if unknown:
        meant = one_of("flag", unknown[0].partition("=")[0], map(_flag, [*parameters, "out"]))
        raise InputError(f"write {unknown[0]} as {meant}")
    values = vars(options)
    folder = values.pop("out")
    arguments = checked_arguments(study, values)

    results.prepare_folder(folder)
    with shown_progress() as progress:
        report = study(**arguments, progress=progress)
    environment = results.environment(torch.device(arguments["device"]))
    print(report, machine(environment), sep="\n")
    settings = {parameter.name: parameter.default for parameter in parameters.values()} | arguments
    content = {"study": name, "settings": settings, "environment": environment}
    content |= {"rows": report.rows(), "notes": report.notes()}
    print_written(results.save_report(report, content, folder, name, "overflow"))
    return 0


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_flag(parser: argparse.ArgumentParser, parameter: Parameter) -> None:
    """Values stay text here. `checked_arguments` reads them, as it does a sweep file's."""
    form: dict[str, Any] = {"metavar": "PATH" if parameter.kind is Path else None}
    if parameter.many:
        form |= {"action": "extend", "nargs": "+"}
    elif parameter.kind is bool:
        form = {"action": argparse.BooleanOptionalAction}
    facts = [parameter.help, ", ".join(map(str, parameter.choices)), str(parameter.range or "")]
    if not parameter.required and parameter.default not in (None, ()):
        defaults = parameter.default if parameter.many else [parameter.default]
        facts.append(f"default: {' '.join(map(str, defaults))}")
    text = "; ".join(filter(None, facts)).replace("%", "%%")
    parser.add_argument(_flag(parameter.name), default=argparse.SUPPRESS, help=text, **form)
