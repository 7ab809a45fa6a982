"""List or run the studies of how half precision breaks normalisation, or trace your own model."""

import argparse
import importlib
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from abnkit.cli.arguments import add_device_and_out
from abnkit.cli.output import machine, shown_progress
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Parameter, checked_arguments, one_of, parameters_of
from abnkit.lab.studies import STUDIES
from abnkit.reports import Report

_TRACE = "abnkit.cli.trace"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # A study's flags are read only once it is chosen, so that other commands import no study.
    parser.add_argument(
        "study", nargs="?", metavar="STUDY", help=f"{', '.join(_names())}; with none, lists them"
    )
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, metavar="...", help="see abnkit overflow STUDY --help"
    )


def run(options: argparse.Namespace) -> int:
    if options.study is None:
        for name in _names():
            print(f"{name:<14}{_summary(_module(name))}")
        print("\nRun one with `abnkit overflow STUDY`. Add --help to see its parameters.")
        return 0
    name = one_of("study", options.study, _names())
    module = _module(name)
    parser = argparse.ArgumentParser(
        prog=f"abnkit overflow {name}", description=_summary(module), allow_abbrev=False
    )
    if name == "trace":
        module.add_arguments(parser)
        return int(module.run(parser.parse_args(options.flags)))
    return _run_study(name, parser, options.flags)


def _names() -> list[str]:
    return [*STUDIES, *(["trace"] if importlib.util.find_spec(_TRACE) else [])]


def _module(name: str) -> ModuleType:
    return importlib.import_module(_TRACE) if name == "trace" else STUDIES[name]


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
    print("Wrote", " and ".join(map(str, _save(name, report, settings, environment, folder))))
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


def _save(
    name: str, report: Report, settings: dict[str, Any], environment: dict[str, Any], folder: Path
) -> list[Path]:
    from abnkit.reports.figures import png_bytes

    data, figure = folder / f"{name}.json", folder / f"{name}.png"
    plain = {
        key: str(value) if isinstance(value, Path) else value for key, value in settings.items()
    }
    content = {"study": name, "settings": plain, "environment": environment}
    results.write_json(data, "overflow", content | {"rows": report.rows(), "notes": report.notes()})
    results.write_whole(figure, png_bytes(report.plot()))
    return [data, figure]
