"""`rotinv report`."""

import argparse
import logging
from pathlib import Path

from lit_rotinv.reports.report import write_report


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("runs", type=Path, nargs="+", help="directories with runs below them")
    parser.add_argument("--out", type=Path, default=Path("reports"), help="default: reports")
    parser.add_argument("--tables_only", action="store_true", help="no figures, and no MLflow run")
    options = parser.parse_args(arguments)
    logging.getLogger("data_modules").setLevel(logging.WARNING)
    print(write_report(options.runs, options.out, options.tables_only))
    print(f"\nThe report is {options.out / 'report.md'}")
