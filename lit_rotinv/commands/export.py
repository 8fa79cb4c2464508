"""`rotinv export`."""

import argparse
from pathlib import Path

from lit_rotinv.commands.options import add_network_option
from lit_rotinv.inference.export import export
from lit_rotinv.tracking.loading import load


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("run", help="a run directory, or an MLflow runs:/ or models:/ URI")
    parser.add_argument(
        "--out", type=Path, required=True, help="a .onnx file, or a new directory for MLflow"
    )
    add_network_option(parser)
    options = parser.parse_args(arguments)
    print(f"Wrote {export(load(options.run, options.network), options.out)}")
