"""Parses the `abnkit` command line, and runs the chosen command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import abnkit
from abnkit.cli import bench, compare, doctor, memory, overflow, report, sweep
from abnkit.jit.errors import BuildError
from abnkit.lab.common.errors import InputError

_COMMANDS = (doctor, compare, memory, overflow, bench, sweep, report)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="abnkit", description=abnkit.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"abnkit {abnkit.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        # Flags cannot be abbreviated, so a new flag never makes an old command line ambiguous.
        subparser = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal must not lose a finished run
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (InputError, BuildError) as error:
        print(f"abnkit: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
