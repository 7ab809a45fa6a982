"""Turn a sweep's results into a CSV file, figures, Markdown and LaTeX tables, and an HTML page."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the results folder of `abnkit sweep`"
    )
    parser.add_argument("--out", type=Path, metavar="OTHER", help="where to write (default: DIR)")
    parser.add_argument("--digits", metavar="N", help="the decimal places in the tables")
    parser.add_argument(
        "--all", action="store_true", help="add stored results that are no longer in the grid"
    )


def run(options: argparse.Namespace) -> int:
    from abnkit.lab.sweeps.report import read_sweep

    report = read_sweep(options.folder, everything=options.all)
    print(report)
    for path in report.save(options.out, digits=options.digits):
        print("Wrote", path)
    return 0
