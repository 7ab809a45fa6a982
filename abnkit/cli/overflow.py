"""List or run the studies of how half precision breaks normalisation, or trace your own model."""

import argparse
import importlib
from types import ModuleType

import torch

from abnkit.cli.arguments import add_device_and_out, add_parameter, flag_of
from abnkit.cli.output import machine, print_written, shown_progress
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import checked_arguments, one_of, parameters_of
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
            print(f"{name:<19}{_summary(_module(name))}")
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
            add_parameter(parser, parameter)
    add_device_and_out(parser)
    options, unknown = parser.parse_known_args(flags)
    if unknown:
        meant = one_of("flag", unknown[0].partition("=")[0], map(flag_of, [*parameters, "out"]))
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
