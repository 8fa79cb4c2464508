"""`rotinv models`."""

import argparse

from lit_rotinv.io.text import format_markdown_table
from lit_rotinv.models.registry import MODELS


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.parse_args(arguments)
    rows = [
        [name, spec.task, "yes" if spec.exact else "no", spec.description]
        for name, spec in MODELS.items()
    ]
    print(format_markdown_table([["Model", "Task", "Exact", "Description"], *rows]))
