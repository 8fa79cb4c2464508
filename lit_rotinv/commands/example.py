"""`rotinv example`."""

import argparse
from pathlib import Path

from lit_rotinv.datasets.example import write_example


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("directory", type=Path, help="where to write the two files")
    paths = write_example(parser.parse_args(arguments).directory)
    print(f"Wrote {' and '.join(map(str, paths))}")
